// x is [..., width], and cos and sin broadcast against it.
#include <algorithm>

#include "custom_ops/ops/ambiguity.h"
#include "custom_ops/ops/norm.h"

namespace fused_rope {
namespace {

constexpr int kMaxRank = 5;  // The kernel has four dimensions before the last.
constexpr int64_t kFewHeads = 256;

struct Run {
  int64_t size = 1;
  int64_t x_stride = 0;
  int64_t table_stride = 0;
};

// x's leading dimensions, innermost first, merged where the tables treat them alike.
std::vector<Run> RunsOf(const Shape& x, const Shape& table) {
  std::vector<Run> runs;
  int64_t x_stride = x[-1], table_stride = x[-1];
  for (int dim = -2; -dim <= x.rank(); --dim) {
    if (x[dim] == 1) continue;
    const bool shared = -dim > table.rank() || table[dim] == 1;
    if (runs.empty() || (runs.back().table_stride == 0) != shared) {
      runs.push_back({1, x_stride, shared ? 0 : table_stride});
    }
    runs.back().size *= x[dim];
    x_stride *= x[dim];
    if (!shared) table_stride *= x[dim];
  }
  return runs;
}

class RmsNormRope : public NormOp {
 public:
  Attributes DeclareAttributes() override {
    return Joined(NormOp::DeclareAttributes(), {{"pairing", &pairing_name_}});
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Shape &x = inputs[0].shape, &cos = inputs.end()[-2].shape;
    Require(x.rank() >= 1 && x.rank() <= kMaxRank, "x must have 1 to ", kMaxRank,
            " dimensions, got shape ", x);
    const int64_t width = x[-1];
    Require(!IsKnown(width) || (width % 2 == 0 && width >= 2 && width <= kMaxNormWidth),
            "x must have an even width of at most ", kMaxNormWidth, ", got shape ", x);
    Require(!(refuses_ambiguity_ && x.rank() >= 4 && cos.rank() == 2 && cos[0] > 1),
            "cos and sin must show which dimension of x, ", x, ", their rows follow, got shape ",
            cos, ". Pass cos[:, None] and sin[:, None] for [batch, seq, heads, width], or ",
            "cos[None, None] and sin[None, None] for [batch, heads, seq, width]");
    bool broadcasts = cos.rank() >= 1 && cos.rank() <= x.rank() && MayEqual(cos[-1], width);
    for (int dim = -2; broadcasts && -dim <= cos.rank(); --dim) {
      broadcasts = MayBroadcast(cos[dim], x[dim]);
    }
    Require(broadcasts, "cos must broadcast against x, ", x, ", and have its width, got ", cos);
    RequireSameShape(inputs.end()[-2], inputs.back());
    if (Weights() == 1) CheckWeightShape(inputs[1], 1, width);
  }

  void CheckDTypes(const Inputs& inputs) const override {
    NormOp::CheckDTypes(inputs);
    CheckAngleDTypes(inputs[0], {&inputs.end()[-2], &inputs.back(), nullptr, nullptr, nullptr});
  }

  Shapes OutputShapes(const Inputs& inputs) const override { return {inputs[0].shape}; }

  Alignment Align(const Inputs& inputs) const override {
    const Shape &x = inputs[0].shape, &table = inputs.back().shape;
    Alignment::Labels of_x, of_table;
    for (int dim = 0; dim < x.rank() - 1; ++dim) {
      of_x[dim] = dim;
      const int own = dim - (x.rank() - table.rank());
      if (own >= 0 && table[own] != 1) of_table[own] = dim;
    }
    Alignment alignment{{of_x}, {of_x}};
    alignment.inputs.resize(1 + Weights());
    alignment.inputs.resize(inputs.size(), of_table);
    return alignment;
  }

 private:
  void Parse() override {
    NormOp::Parse();
    const auto pairing = PairingAttribute::Of(pairing_name_);
    refuses_ambiguity_ = pairing.refuses_ambiguity;
    pairing_ = ParsePairing(pairing.name);
  }

  std::string InputName(size_t i) const override {
    return i == 1 && Weights() == 1 ? "weight" : Op::InputName(i);
  }
  int PartOfWeight(size_t) const override { return 0; }

  NormRotateParams Plan(const Tensors& inputs) const override {
    const Tensor &x = inputs[0], &cos = inputs[1 + Weights()], &sin = inputs[2 + Weights()];

    // Runs along which the tables change are tokens. Others are heads, unless that would leave a
    // few tokens with a multitude of heads: threads and weight gradients divide the work by tokens.
    const std::vector<Run> runs = RunsOf({x.dims()}, {cos.dims()});
    std::vector<Run> tokens, heads;
    int spare_tokens =
        2 - std::count_if(runs.begin(), runs.end(), [](Run run) { return run.table_stride; });
    for (const Run& run : runs) {
      const bool is_token = run.table_stride != 0 || (run.size > kFewHeads && spare_tokens-- > 0);
      (is_token ? tokens : heads).push_back(run);
    }
    tokens.resize(2);
    heads.resize(2);
    Require(tokens[0].size * tokens[1].size <= kMaxTokens &&
                heads[0].size * heads[1].size <= kMaxHeadExtent,
            "x must have fewer rows, got shape ", Shape{x.dims()});

    NormRotateParams params{};
    params.batch = tokens[1].size;
    params.seq = tokens[0].size;
    params.head_dim = params.rotary_dim = Shape{x.dims()}[-1];
    params.pairing = pairing_;
    Part& part = params.parts[0];
    part.heads = heads[0].size * heads[1].size;
    part.heads_per_group = heads[0].size;
    part.x_strides = part.y.strides = {tokens[1].x_stride, tokens[0].x_stride, heads[1].x_stride,
                                       heads[0].x_stride};
    part.width = params.head_dim;
    part.x = DataOf(x);
    part.rotates = true;
    part.norm = Norm::kEachHead;
    params.angles =
        Angles::OfTables({DataOf(cos), tokens[1].table_stride, tokens[0].table_stride, 1},
                         {DataOf(sin), tokens[1].table_stride, tokens[0].table_stride, 1},
                         params.seq, cos.dtype() != x.dtype());
    return params;
  }

  std::string pairing_name_ = "half";
  Pairing pairing_{};
  bool refuses_ambiguity_ = false;
};

Schema SchemaOf(int weights) {
  const std::string name = "fused_rms_norm_rope_" + std::to_string(weights);
  return {name, NormOp::Variables("x", weights), {"cos", "sin"}, {"out"}};
}

[[maybe_unused]] const bool kDefined[] = {Define<RmsNormRope>(SchemaOf(0)),
                                          Define<RmsNormRope>(SchemaOf(1))};

}  // namespace
}  // namespace fused_rope
