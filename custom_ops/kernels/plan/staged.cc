#include "custom_ops/kernels/plan/staged.h"

#include <optional>

#include "custom_ops/kernels/plan/slots.h"
#include "custom_ops/kernels/plan/tuning.h"

namespace fused_rope::plan {
namespace {

using namespace tuning::staged;
using tuning::rotate::kBlockThreads;

bool CanStage(const Work& work) {
  const Angles& angles = work.angles;
  const bool skips_some = work.in_place && work.rotary_dim < work.head_dim;
  const bool tables_are_strided = angles.source == AngleSource::kCosSin &&
                                  (angles.cos.column_stride != 1 || angles.sin.column_stride != 1);
  return BytesOf(work.dtype) == sizeof(StagedElement) && work.head_dim <= kTileElements &&
         DataFits(work, kPerWord) && !skips_some && !tables_are_strided && !work.from_adjacent;
}

// None unless x and y have the same runs, aligned alike.
std::optional<Runs> RunsOf(const Work& work, const Part& part) {
  const Strides &x = part.x.strides, &y = part.y.strides;
  const auto token = work.SeqIsOutermost() ? &Strides::batch : &Strides::seq;
  const auto is_packed = [&](auto along) {
    return x.*along == work.head_dim && y.*along == work.head_dim;
  };
  const bool are_heads = part.heads > 1 && !is_packed(&Strides::head);
  const auto between_runs = are_heads ? &Strides::head : token;
  const auto distance =
      reinterpret_cast<uintptr_t>(part.x.data) - reinterpret_cast<uintptr_t>(part.y.data);
  const int64_t differences = (x.batch - y.batch) | (x.seq - y.seq) | (x.head - y.head);
  const bool are_alike = distance % kVectorBytes == 0 && differences % kPerVector == 0;
  if ((are_heads && !is_packed(token)) || !are_alike) return std::nullopt;
  return Runs{are_heads, x.*between_runs, y.*between_runs};
}

// Returns how many segments there are.
uint32_t CutSegments(const Work& work, StagedTiling& tiling) {
  const TokenOrder& tokens = tiling.tokens = TokenOrder::Of(work, tuning::rotate::kTurnBytes);
  const uint32_t stretch = tokens.stretch.divisor();
  const bool takes_turns = !work.SeqIsOutermost() && stretch < work.seq;
  tiling.segment_tokens = AreEvenlySpaced(work) && !takes_turns ? tokens.count
                          : work.SeqIsOutermost()               ? work.batch
                                                                : stretch;
  const uint32_t segments = tokens.count / tiling.segment_tokens;
  tiling.last_turn = takes_turns ? segments - work.batch : segments;
  tiling.last_tokens = (work.seq - 1) % stretch + 1;
  return segments;
}

void CutTiles(const Work& work, StagedTiling& tiling) {
  const uint32_t heads = work.Heads();
  const auto nearest = [](uint32_t n, uint32_t d) { return std::max((n + d / 2) / d, 1u); };
  const uint32_t rows = std::clamp<int64_t>(work.batch * work.seq * heads / kEnoughTiles, 1,
                                            kTileElements / work.head_dim);
  const bool runs_are_heads =
      std::any_of(tiling.runs, tiling.runs + kMaxParts, [](Runs x) { return x.are_heads; });
  const uint32_t least = runs_are_heads ? CeilDiv(kRunElements, work.head_dim) : 1;
  tiling.tile_tokens =
      std::min(std::max(nearest(rows, heads), std::min(least, rows)), tiling.segment_tokens);
  tiling.tile_heads = CeilDiv(heads, nearest(heads, rows / tiling.tile_tokens));
  tiling.head_groups = Divider(CeilDiv(heads, tiling.tile_heads));
  tiling.segment_tiles = Divider(CeilDiv(tiling.segment_tokens, tiling.tile_tokens));
}

// A thread takes two pairs at a time.
void ShareOutPairs(uint32_t pairs, StagedTiling& tiling) {
  const uint32_t of_token =
      std::max<uint32_t>(kBlockThreads / tiling.tile_tokens, kLeastThreadsOfToken);
  const uint32_t x = CeilDiv(pairs, 2 * CeilDiv(pairs, 2 * of_token));
  const uint32_t y = std::min(of_token / x, tiling.tile_heads);
  tiling.pair_threads = Divider(x);
  tiling.head_threads = Divider(y);
  tiling.token_threads = kBlockThreads / (x * y);
}

void CountTouches(const Angles& angles, uint32_t rotary_dim, StagedTiling& tiling) {
  tiling.last_column = (rotary_dim >> angles.per_pair) - 1;
  const uint32_t entry_bytes = angles.tables_are_wide ? sizeof(float) : sizeof(StagedElement);
  const uint32_t sectors = CeilDiv<uint32_t>(tiling.last_column * entry_bytes, kSectorBytes) + 1;
  tiling.touches = Divider(angles.source == AngleSource::kCosSin ? sectors : angles.positions.axes);
}

}  // namespace

bool TryPlanStaged(const Work& work, Launch& launch, StagedTiling& tiling) {
  if (!CanStage(work)) return false;
  for (int i = 0; i < kMaxParts; ++i) {
    const Part& part = work.parts[i];
    tiling.first_head[i + 1] = tiling.first_head[i] + part.heads;
    const auto runs = part.heads > 0 ? RunsOf(work, part) : Runs{};
    if (!runs) return false;
    tiling.runs[i] = *runs;
  }
  const int64_t segments = CutSegments(work, tiling);
  CutTiles(work, tiling);
  const int64_t blocks = segments * tiling.segment_tiles.divisor() * tiling.head_groups.divisor();
  if (blocks > INT32_MAX) return false;
  ShareOutPairs(work.rotary_dim / 2, tiling);
  CountTouches(work.angles, work.rotary_dim, tiling);

  launch.instance.kernel = Kernel::kRotateStaged;
  launch.instance.width = 1;
  launch.grid = {static_cast<uint32_t>(blocks)};
  launch.block = {kBlockThreads};
  launch.shared_bytes = sizeof(StagedElement) *
                        StagedRoom(tiling.tile_tokens, work.head_dim, tiling.tile_heads, kMaxParts);
  return true;
}

}  // namespace fused_rope::plan
