// x is [..., width], and cos and sin broadcast against it.
#include <algorithm>

#include "custom_ops/errors.h"
#include "custom_ops/norm_rotate/signature.h"
#include "custom_ops/rotate/angles.h"

namespace fused_rope {
namespace {

constexpr int kPairing = kCommonAttributes;
constexpr int kMaxRank = 5;  // The kernel has four dimensions before the last.
constexpr int64_t kFewHeads = 256;

Rotation RotationOf(const Attributes& attributes) {
  const auto one = BitCast<int64_t>(1.0);
  return Rotation::Parse("bshd", AttributeAt<std::string>(attributes, kPairing), 0, 0, 0, one, one,
                         false);
}

void Check(const Shapes& inputs, const Attributes& attributes) {
  RotationOf(attributes);
  const auto &x = inputs[0], &cos = inputs.end()[-2], &sin = inputs.back();
  Require(x && cos && sin, "x, cos and sin must be tensors that hold data, got none");
  Require(x->rank() >= 1 && x->rank() <= kMaxRank, "x must have 1 to ", kMaxRank,
          " dimensions, got shape ", *x);
  const int64_t width = (*x)[-1];
  Require(!IsKnown(width) || (width % 2 == 0 && width >= 2 && width <= kMaxNormWidth),
          "x must have an even width of at most ", kMaxNormWidth, ", got shape ", *x);
  bool broadcasts = cos->rank() >= 1 && cos->rank() <= x->rank() && MayEqual((*cos)[-1], width);
  for (int dim = -2; broadcasts && -dim <= cos->rank(); --dim) {
    broadcasts = MayBroadcast((*cos)[dim], (*x)[dim]);
  }
  Require(broadcasts, "cos must broadcast against x, ", *x, ", and have its width, got ", *cos);
  Require(MayEqual(*cos, *sin), "sin must have the shape of cos, ", *cos, ", got ", *sin);
  if (inputs.size() == 4) CheckWeightShape(inputs[1], "weight", width);
}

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

NormPlan Plan(const std::vector<Tensor>& inputs, const Attributes& attributes) {
  Check(ShapesOf(inputs), attributes);
  const Tensor &x = inputs[0], &cos = inputs.end()[-2], &sin = inputs.back();
  const int width = Shape{x.dims()}[-1];

  // Runs along which the tables change are tokens. Others are heads, unless that would leave a few
  // tokens with a multitude of heads: threads and weight gradients divide the work by tokens.
  std::vector<Run> runs, tokens, heads;
  if (x.numel() > 0) runs = RunsOf({x.dims()}, {cos.dims()});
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

  NormPlan plan{};
  NormRotateParams& params = plan.params;
  params.batch = tokens[1].size;
  params.seq = tokens[0].size;
  params.head_dim = params.rotary_dim = width;
  Part& part = params.parts[0];
  part.heads = heads[0].size * heads[1].size;
  part.heads_per_group = heads[0].size;
  part.x_strides = part.y_strides = {tokens[1].x_stride, tokens[0].x_stride, heads[1].x_stride,
                                     heads[0].x_stride};
  part.normalises = part.rotates = true;

  const Rotation rotation = RotationOf(attributes);
  const Tensor angle_inputs[kAngleInputs] = {cos, sin};
  params.pairing = rotation.pairing;
  params.angles = CheckedAngles(x, "x", angle_inputs, rotation, width);
  params.angles.cos = {DataOf(cos), tokens[1].table_stride, tokens[0].table_stride, 1};
  params.angles.sin = {DataOf(sin), tokens[1].table_stride, tokens[0].table_stride, 1};
  params.angles.table_rows = params.seq;
  if (inputs.size() == 4) plan.weights = {{0, "weight"}};
  return plan;
}

Alignment Align(const Shapes& inputs, const Attributes&) {
  const Shape &x = *inputs[0], &table = *inputs.back();
  Alignment::Dims of_output, of_table;
  for (int dim = 0; dim < x.rank() - 1; ++dim) {
    of_output[dim] = dim;
    const int own = dim - (x.rank() - table.rank());
    if (own >= 0 && table[own] != 1) of_table[own] = dim;
  }
  return {{of_table, of_table}, of_output, 0};
}

}  // namespace

const NormOp& RmsNormRope() {
  static const NormOp op{"fused_rms_norm_rope",
                         "x",
                         1,
                         {"cos", "sin"},
                         {"out"},
                         AfterCommonAttributes({"pairing: std::string"}),
                         Check,
                         [](const Shape& x, const Attributes&) { return std::vector{x}; },
                         Plan,
                         Align};
  return op;
}

}  // namespace fused_rope
