// rms_norm_rope: x is [..., width], and cos and sin broadcast against it.
#include <algorithm>

#include "custom_ops/ops/broadcast.h"
#include "custom_ops/ops/rotating_op.h"

namespace fused_rope {
namespace {

constexpr int kMaxRank = 5;  // The kernel has four dimensions before the last.
constexpr int64_t kFewHeads = 256;

// Consecutive dimensions of x that the tables either all change along, or are all shared along.
struct Run {
  int innermost = kNoDim;
  int64_t size = 1;
  bool shares_tables = true;
};

// Those of x's leading dimensions, innermost first. Both x and the tables are contiguous.
std::vector<Run> RunsOf(const Shape& x, const Broadcast& table) {
  std::vector<Run> runs;
  for (int dim = x.rank() - 2; dim >= 0; --dim) {
    if (x[dim] == 1) continue;
    const bool shares = table.ExtentAlong(dim) == 1;
    if (runs.empty() || runs.back().shares_tables != shares) runs.push_back({dim, 1, shares});
    runs.back().size *= x[dim];
  }
  return runs;
}

class RmsNormRope : public RotatingOp {
 public:
  Attributes DeclareAttributes() override {
    return {{"eps", &eps_},
            {"scale", &scale_},
            {"out_dtype", &out_dtype_name_},
            {"pairing", &pairing_.stored}};
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Shape &x = inputs[0].shape, &cos = inputs.end()[-2].shape;
    Require(x.rank() >= 1 && x.rank() <= kMaxRank, "x must have 1 to ", kMaxRank,
            " dimensions, got shape ", x);
    const int64_t width = x[-1];
    Require(!IsKnown(width) || (width % 2 == 0 && width >= 2 && width <= kMaxNormWidth),
            "x must have an even width of at most ", kMaxNormWidth, ", got shape ", x);
    Require(!(pairing_.refuses_ambiguity && x.rank() >= 4 && cos.rank() == 2 && cos[0] > 1),
            "cos and sin must show which dimension of x, ", x, ", their rows follow, got shape ",
            cos, ". Pass cos[:, None] and sin[:, None] for [batch, seq, heads, width], or ",
            "cos[None, None] and sin[None, None] for [batch, heads, seq, width]");
    Require(Broadcast(cos, x.rank()).Fits(x) && MayEqual(cos[-1], width),
            "cos must broadcast against x, ", x, ", and have its width, got ", cos);
    RequireSameShape(inputs.end()[-2], inputs.back());
    CheckWeightShapes(inputs, /*q_heads=*/1, /*k_heads=*/0, width);
  }

  void CheckDTypes(const Inputs& inputs) const override {
    RequireUpToFloat32(inputs[0]);
    CheckWeightDTypes(inputs);
    CheckAngleDTypes(inputs[0], {&inputs.end()[-2], &inputs.back()});
  }

  Alignment Align(const Inputs& inputs) const override {
    const Broadcast table(inputs.back().shape, inputs[0].shape.rank());
    Alignment alignment{{table.OperandLabels()}, {table.OperandLabels()}};
    alignment.inputs.resize(1 + Weights());
    alignment.inputs.resize(inputs.size(), table.TableLabels());
    return alignment;
  }

 private:
  void Parse() override {
    RotatingOp::Parse();
    pairing_.Parse(/*may_be_from_adjacent=*/false, /*may_have_suffix=*/true);
  }

  std::string InputName(size_t i) const override {
    return i == 1 && Weights() == 1 ? "weight" : Op::InputName(i);
  }

  Work RotationOf(const Tensors& inputs, const Tensors& y,
                  const Tensors& x_gradients) const override {
    const Tensor &x = inputs[0], &cos = inputs.end()[-2], &sin = inputs.back();
    const Shape shape{x.dims()};
    const Broadcast table({cos.dims()}, shape.rank());

    // Runs along which the tables change are tokens. Others are heads, unless that would leave a
    // few tokens with a multitude of heads: threads and weight gradients divide the work by tokens.
    const std::vector<Run> runs = RunsOf(shape, table);
    std::vector<Run> tokens, heads;
    int spare_tokens =
        2 - std::count_if(runs.begin(), runs.end(), [](Run run) { return !run.shares_tables; });
    for (const Run& run : runs) {
      const bool is_token = !run.shares_tables || (run.size > kFewHeads && spare_tokens-- > 0);
      (is_token ? tokens : heads).push_back(run);
    }
    tokens.resize(2);
    heads.resize(2);
    Require(tokens[0].size * tokens[1].size <= kMaxTokens &&
                heads[0].size * heads[1].size <= kMaxHeadExtent,
            "x must have fewer rows, got shape ", shape);

    const Walk walk{tokens[1].innermost, tokens[0].innermost, heads[0].innermost,
                    heads[1].innermost};
    Work work{};
    work.dtype = DTypeOf(x);
    work.batch = tokens[1].size;
    work.seq = tokens[0].size;
    work.head_dim = work.rotary_dim = shape[-1];
    work.pairing = pairing_.kind;
    work.angles = ReadTables({&cos, &sin}, table.OfTable(walk), work.seq, x.dtype());
    Part& part = work.parts[0];
    part = Part::Of(walk.ViewOf(x), walk.ViewOf(y[0]), heads[0].size * heads[1].size, shape[-1]);
    part.heads_per_group = heads[0].size;
    part.norm = Norm::kEachHead;  // Also without a weight.
    if (!x_gradients.empty()) part.x_gradient = walk.ViewOf(x_gradients[0]);
    return work;
  }

  PairingAttribute pairing_;
};

const Schema kSchema{"fused_rms_norm_rope_", {"x"}, {"cos", "sin"}, {"out"}};

[[maybe_unused]] const bool kDefined[] = {Define<RmsNormRope>(WithWeights(0, kSchema)),
                                          Define<RmsNormRope>(WithWeights(1, kSchema))};

}  // namespace
}  // namespace fused_rope
