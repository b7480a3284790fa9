// qkv is the rotation's layout without its heads, and with every head in its last dimension.
#include "custom_ops/errors.h"
#include "custom_ops/norm_rotate/signature.h"
#include "custom_ops/rotate/angles.h"

namespace fused_rope {
namespace {

enum Attribute {
  kPacking = kCommonAttributes,
  kNormalised,
  kHeads,
  kKvHeads,
  kHeadDim,
  kRotation,  // The first of the rotation's own.
};

struct Packing {
  bool grouped;
  int64_t heads, kv_heads, head_dim;

  explicit Packing(const Attributes& attributes)
      : grouped(AttributeAt<std::string>(attributes, kPacking) == "grouped"),
        heads(AttributeAt<int>(attributes, kHeads)),
        kv_heads(AttributeAt<int>(attributes, kKvHeads)),
        head_dim(AttributeAt<int>(attributes, kHeadDim)) {}

  int64_t Width() const { return (heads + 2 * kv_heads) * head_dim; }

  // A shard of grouped heads is itself such a packing.
  Packing OfShard(int64_t width) const {
    Packing shard = *this;
    if (grouped && width > 0 && Width() % width == 0 && Width() > 0 &&
        kv_heads % (Width() / width) == 0) {
      shard.heads /= Width() / width;
      shard.kv_heads /= Width() / width;
    }
    return shard;
  }
};

Rotation RotationOf(const Attributes& attributes) {
  Attributes own(attributes.begin() + kRotation, attributes.end());
  own.push_back(false);
  return Rotation::Parse(own);
}

std::vector<Shape> OutputShapes(const Shape& qkv, const Attributes& attributes) {
  const size_t heads_dim = AttributeAt<std::string>(attributes, kRotation).find('h');
  if (qkv.rank() < 1 || qkv.rank() > 3 || heads_dim >= static_cast<size_t>(qkv.rank()))
    return {qkv, qkv, qkv};
  const Packing packing = Packing(attributes).OfShard(qkv[-1]);
  const auto with_heads = [&](int64_t heads) {
    std::vector<int64_t> dims = common::vectorize(qkv.dims);
    dims.back() = std::max<int64_t>(packing.head_dim, 0);
    dims.insert(dims.begin() + heads_dim, std::max<int64_t>(heads, 0));
    return Shape{common::make_ddim(dims)};
  };
  return {with_heads(packing.heads), with_heads(packing.kv_heads), with_heads(packing.kv_heads)};
}

std::vector<std::pair<int, const char*>> WeightsOf(const Attributes& attributes) {
  const auto& normalised = AttributeAt<std::string>(attributes, kNormalised);
  std::vector<std::pair<int, const char*>> weights;
  if (normalised == "q" || normalised == "qk") weights.emplace_back(0, "q_weight");
  if (normalised == "k" || normalised == "qk") weights.emplace_back(1, "k_weight");
  return weights;
}

// Returns the width of the rotary window.
int CheckAs(const Packing& packing, const Shapes& inputs, const Attributes& attributes) {
  const auto& name = AttributeAt<std::string>(attributes, kPacking);
  const auto [grouped, heads, kv_heads, head_dim] = packing;
  Require(grouped || name == "concat", "packing must be concat or grouped, got '", name, "'");
  Require(heads >= 1 && kv_heads >= 1 && std::max(heads, kv_heads) <= kMaxHeadExtent,
          "num_heads and num_kv_heads must be from 1 to ", kMaxHeadExtent, ", got ", heads, " and ",
          kv_heads);
  Require(!grouped || heads % kv_heads == 0, "num_heads must be a multiple of num_kv_heads, ",
          kv_heads, ", to be grouped, got ", heads);
  Require(head_dim >= 2 && head_dim <= kMaxNormWidth, "head_dim must be from 2 to ", kMaxNormWidth,
          ", got ", head_dim);
  const Rotation rotation = RotationOf(attributes);
  Require(inputs[0].has_value(), "qkv must be a tensor that holds data, got none");
  const Shape& qkv = *inputs[0];
  Require(qkv.rank() == rotation.layout.rank - 1 && MayEqual(qkv[-1], packing.Width()),
          "qkv must have ", rotation.layout.rank - 1,
          " dimensions, the last of (num_heads + 2 * num_kv_heads) * head_dim = ", packing.Width(),
          ", got shape ", qkv);

  const auto weights = WeightsOf(attributes);
  Require(weights.size() == SplitQkv().WeightsAmong(inputs.size()),
          "normalised must name a part for each weight");
  for (size_t i = 0; i < weights.size(); ++i)
    CheckWeightShape(inputs[1 + i], weights[i].second, head_dim);

  Shapes rotated(1 + kAngleInputs);
  rotated[0] = OutputShapes(qkv, attributes)[0];
  rotated[1 + kFrequencies] = inputs.end()[-2];
  rotated[1 + kPositionIds] = inputs.back();
  return RotationShapes(rotated).Check(rotation);
}

// Which of qkv's dimensions an output's is.
int PackedDim(int dim, const Layout& layout) { return dim > layout.heads ? dim - 1 : dim; }

NormPlan Plan(const std::vector<Tensor>& inputs, const Attributes& attributes) {
  const Shapes shapes = ShapesOf(inputs);
  const Packing packing =
      Packing(attributes).OfShard(shapes[0] && shapes[0]->rank() > 0 ? (*shapes[0])[-1] : 0);
  NormPlan plan{{}, WeightsOf(attributes)};
  NormRotateParams& params = plan.params;
  params.rotary_dim = CheckAs(packing, shapes, attributes);

  const Tensor& qkv = inputs[0];
  const Rotation rotation = RotationOf(attributes);
  const Layout& layout = rotation.layout;
  const std::vector<Shape> outputs = OutputShapes(*shapes[0], attributes);
  const Tensor angle_inputs[kAngleInputs] = {{}, {}, {}, inputs.end()[-2], inputs.back()};
  params.batch = layout.BatchOf(outputs[0]);
  params.seq = outputs[0][layout.seq];
  params.head_dim = packing.head_dim;
  params.angles = CheckedAngles(qkv, "qkv", angle_inputs, rotation, params.rotary_dim);
  params.pairing = rotation.pairing;
  params.rotary_start = rotation.rotary_start;

  const int64_t groups = packing.grouped ? packing.kv_heads : 1;
  const auto x_stride = [&](int dim) {
    return dim < 0 ? 0 : StrideOf(qkv, PackedDim(dim, layout));
  };
  int64_t x_start = 0;
  for (int i = 0; i < kMaxParts; ++i) {
    Part& part = params.parts[i];
    const common::DDim y = common::stride(outputs[i].dims);
    part.heads = outputs[i][layout.heads];
    part.heads_per_group = part.heads / groups;
    part.x_start = x_start;
    part.x_strides = {x_stride(layout.batch), x_stride(layout.seq), packing.Width() / groups,
                      packing.head_dim};
    part.y_strides = {layout.batch < 0 ? 0 : y[layout.batch], y[layout.seq],
                      y[layout.heads] * part.heads_per_group, y[layout.heads]};
    part.rotates = i < 2;
    x_start += part.heads_per_group * packing.head_dim;
  }
  for (const auto& [part, name] : plan.weights) params.parts[part].normalises = true;
  return plan;
}

// As for the rotation, a shard of the sequence needs ids to know where it lies.
Alignment Align(const Shapes& inputs, const Attributes& attributes) {
  const Layout layout = RotationOf(attributes).layout;
  const Packing packing(attributes);
  const std::optional<Shape>& ids = inputs.back();
  Alignment::Dims of_outputs, of_ids;
  if (layout.batch >= 0) of_outputs[layout.batch] = PackedDim(layout.batch, layout);
  if (packing.grouped) of_outputs[layout.heads] = inputs[0]->rank() - 1;
  if (ids) of_ids[ids->rank() - 1] = of_outputs[layout.seq] = PackedDim(layout.seq, layout);
  if (ids && ids->rank() >= 2 && (*ids)[-2] != 1 && layout.batch >= 0) {
    of_ids[ids->rank() - 2] = of_outputs[layout.batch];
  }
  return {{{}, of_ids}, of_outputs, packing.kv_heads};
}

}  // namespace

const NormOp& SplitQkv() {
  static const NormOp op{
      "fused_rope_split_qkv",
      "qkv",
      2,
      {"frequencies@OPTIONAL", "position_ids@OPTIONAL"},
      {"q", "k", "v"},
      AfterCommonAttributes({
          "packing: std::string",     // "concat" or "grouped".
          "normalised: std::string",  // Whose the weights are: "", "q", "k" or "qk".
          "num_heads: int",
          "num_kv_heads: int",
          "head_dim: int",
          "layout: std::string",
          "pairing: std::string",
          "rotary_start: int",
          "rotary_dim: int",
          "offset: int64_t",
          "base_bits: int64_t",
          "amplitude_bits: int64_t",
      }),
      [](const Shapes& inputs, const Attributes& attributes) {
        CheckAs(Packing(attributes), inputs, attributes);
      },
      OutputShapes,
      Plan,
      Align};
  return op;
}

}  // namespace fused_rope
