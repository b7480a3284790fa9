// Plans generated work for one card. It prints "reached <instance>" or "missed <instance>" for each
// listed one, and "failed <why>" for each plan that does not fit the card or cover its work.
//
//   check SEEDS MULTIPROCESSORS MAX_THREADS MAX_BLOCKS SHARED_BYTES BYTES_PER_SECOND
//   HAS_BULK_COPIES
#include <iostream>
#include <set>
#include <sstream>

#include "custom_ops/kernels/plan/softmax.h"
#include "tests/kernels/plans/cover.h"
#include "tests/kernels/plans/generate.h"

using namespace fused_rope;
using namespace fused_rope::plan;

namespace {

constexpr uint32_t kWalkedSeeds = 3200;

Card card;
std::set<std::pair<Kernel, int>> reached;

// The kernels' static shared memory, as nvcc reports it, is below this for an instance.
uint32_t StaticBytes(const Instance& x) {
  const bool is_norm = x.kernel == Kernel::kNorm || x.kernel == Kernel::kNormBackward;
  return is_norm ? 1664 * (x.heads + 1) * (x.kernel == Kernel::kNorm ? 1 : 2) : 32 << 10;
}

void ExpectFits(const Launch& x, uint32_t most_threads) {
  reached.insert({x.instance.kernel, IndexOf(x.instance)});
  const uint32_t threads = x.block.x * x.block.y * x.block.z;
  Expect(threads >= 1 && threads <= std::min({most_threads, 1024u, card.max_threads}) &&
             x.block.z <= 64,
         "the block has too many threads");
  Expect(x.grid.x >= 1 && x.grid.x <= INT32_MAX && x.grid.y - 1 < 65535 && x.grid.z - 1 < 65535,
         "the grid is too large, or empty");
  Expect(x.shared_bytes + StaticBytes(x.instance) <= card.shared_bytes, "too much shared memory");
}

// Whether so many groups of a size cover a count, with none to spare.
bool Covers(int64_t groups, int64_t size, int64_t count) { return groups == CeilDiv(count, size); }

void CheckSum(const SumRowsPlan& plan) {
  if (plan.Floats() == 0) return;
  const Launch& x = plan.launch;
  ExpectFits(x, tuning::sums::kRowsBlockThreads);
  Expect(Covers(x.grid.x, x.block.x, std::max(plan.sums[0].size, plan.sums[1].size)) &&
             x.grid.y == 1u + (plan.sums[1].rows > 0),
         "rows are not added up whole");
}

void CheckTeams(uint32_t size, uint32_t threads) {
  const Fit fit = FitOf(size);
  Expect(fit == Fit::kWithinWarp || threads / size < kMaxTeams, "too many teams");
  Expect(fit != Fit::kAnywhere || size <= (kMaxWarpsOfUnfitTeam - 1) * kWarpThreads + 1,
         "a team lies in too many warps");
}

void CheckRotation(Generator& generator, bool covers, std::ostream& out) {
  const Work work = generator.Rotation();
  const RotatePlan plan = PlanRotate(work, card);
  out << plan;
  ExpectFits(plan.launch, tuning::rotate::kBlockThreads);
  if (!covers) return;
  Outputs outputs(work, &Part::y, generator.end());
  (plan.launch.instance.kernel == Kernel::kRotate ? CoverSlots : CoverTiles)(plan, outputs);
  outputs.ExpectAllWritten();
}

template <Kernel kKernel>
void CheckNorm(Generator& generator, bool covers, std::ostream& out) {
  const Work work = generator.Norm(kKernel == Kernel::kNormBackward);
  const NormPlan plan = PlanNorm(kKernel, work, card);
  out << plan;
  ExpectFits(plan.launch, plan.launch.instance.threads);
  CheckSum(plan.sum);
  for (const NormSection& s : plan.tiling.sections) {
    if (s.normalises) CheckTeams(s.team_threads.divisor(), plan.launch.block.x);
  }
  if (!covers) return;
  Outputs outputs(work, kKernel == Kernel::kNorm ? &Part::y : &Part::x_gradient, generator.end());
  CoverNorm(plan, outputs);
  outputs.ExpectAllWritten();
}

// The remaining kernels number their work plainly, by their place in the grid.
void CheckSumHeads(Generator& generator, bool, std::ostream& out) {
  const Work work = generator.SumOfHeads();
  const SumHeadsPlan plan = PlanSumHeads(work);
  const Launch& x = plan.launch;
  out << plan;
  ExpectFits(x, tuning::rotate::kBlockThreads);
  Expect(Covers(x.grid.x, x.block.z, work.batch * work.seq) &&
             Covers(x.grid.y, x.block.x, CeilDiv(work.head_dim, 2 * x.instance.width)),
         "tokens or slots are left out");
}

void CheckTableGradients(Generator& generator, bool, std::ostream& out) {
  const Work work = generator.TableGradients();
  if (work.batch * work.seq * work.Heads() > INT32_MAX) return;  // That may be refused.
  const TableGradientPlan plan = PlanTableGradients(work);
  const Launch& x = plan.launch;
  out << plan;
  ExpectFits(x, tuning::rotate::kBlockThreads);
  CheckSum(plan.sum);
  Expect(
      Covers(x.grid.x, x.block.z, plan.tiling.rows) &&
          Covers(x.grid.y, x.block.x, plan.tiling.slots.count) &&
          int64_t{plan.tiling.rows} * plan.tiling.sharers == work.batch * work.seq * work.Heads(),
      "rows, slots or heads are left out");
  Expect(plan.sum.sums[0].rows == (x.grid.z > 1 ? x.grid.z : 0), "blocks' sums are left out");
}

void CheckRows(const Launch& x, uint32_t spans, uint32_t keys) {
  const uint32_t overhang = x.instance.is_ragged ? x.instance.width - 1 : 0;
  CheckTeams(x.block.x, x.block.x * x.block.y);
  Expect(
      Covers(spans, x.block.x * tuning::softmax::kTileVectors * x.instance.width, keys + overhang),
      "keys are left out");
}

void CheckSoftmax(Generator& generator, bool, std::ostream& out) {
  const SoftmaxParams params = generator.Softmax();
  for (const Kernel kernel : {Kernel::kSoftmax, Kernel::kSoftmaxBackward}) {
    const auto [launch, tiling] = PlanSoftmax(kernel, params);
    out << launch << "; ";
    ExpectFits(launch, kernel == Kernel::kSoftmax ? 1024 : tuning::softmax::kMostBackwardThreads);
    CheckRows(launch, tiling.spans, params.keys);
    Expect(Covers(launch.grid.x, launch.block.y, params.extents.Product()), "rows are left out");
    Expect(tiling.spans == 1 || (launch.instance.has_spans && launch.block.y == 1),
           "spans are left out");
  }
  const auto [launch, tiling, sum] = PlanMaskGradient(params);
  out << launch;
  ExpectFits(launch, tuning::softmax::kBlockThreads);
  CheckSum(sum);
  CheckRows(launch, tiling.spans.divisor(), params.keys);
  Expect(Covers(launch.grid.x / tiling.spans.divisor(), launch.block.y,
                params.mask.extents.Product()) &&
             Covers(launch.grid.y, tiling.run_length, params.Sharing().Product()),
         "rows are left out");
}

}  // namespace

int main(int, char** arguments) {
  const auto whole = [&](int i) { return static_cast<uint32_t>(std::stoul(arguments[i])); };
  card = {whole(2), whole(3), whole(4), whole(5), std::stod(arguments[6]), whole(7) != 0};
  for (uint32_t seed = 0; seed < whole(1); ++seed) {
    // Walking the threads takes time, so most work is only planned. Rare instances need many seeds.
    const bool covers = seed < kWalkedSeeds && seed % 4 == 0;
    const int64_t most_elements = !covers     ? int64_t{1} << (20 + seed % 17)
                                  : seed % 64 ? 50'000
                                              : 5'000'000;
    for (const auto check :
         {CheckRotation, CheckNorm<Kernel::kNorm>, CheckNorm<Kernel::kNormBackward>, CheckSumHeads,
          CheckTableGradients, CheckSoftmax}) {
      Generator generator(seed, most_elements, 256);
      std::ostringstream plan;
      try {
        check(generator, covers, plan);
      } catch (const std::exception& error) {
        std::cout << "failed seed " << seed << ": " << error.what() << ": " << plan.str() << '\n';
      }
    }
  }
  for (int i = 0; i < kInstances.count; ++i) {
    const Instance& x = kInstances.all[i];
    std::cout << (reached.count({x.kernel, IndexOf(x)}) ? "reached " : "missed ") << x << '\n';
  }
}
