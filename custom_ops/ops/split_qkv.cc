// split_qkv: cuts qkv into q, k and v, and normalises and rotates q and k. qkv has the rotation's
// layout without the dimension of the heads, which all lie side by side in its last.
#include <algorithm>

#include "custom_ops/ops/rotating_op.h"

namespace fused_rope {
namespace {

class SplitQkv : public RotatingOp {
 public:
  Attributes DeclareAttributes() override {
    const Attributes own = {{"eps", &eps_},
                            {"scale", &scale_},
                            {"out_dtype", &out_dtype_name_},
                            {"packing", &packing_},
                            {"normalised", &normalised_},
                            {"num_heads", &heads_},
                            {"num_kv_heads", &kv_heads_},
                            {"head_dim", &head_dim_}};
    return Joined(own, rotation_.Declare());
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Shape& qkv = inputs[0].shape;
    const int rank = rotation_.layout.rank - 1;
    Require(qkv.rank() == rank && MayEqual(qkv[-1], Width() / ShardsOf(qkv)), "qkv must have ",
            rank, " dimensions, the last of (num_heads + 2 * num_kv_heads) * head_dim = ", Width(),
            ", got shape ", qkv, ". A plain tensor under fleet takes its own rank's head counts.");
    CheckWeightShapes(inputs, heads_ / ShardsOf(qkv), kv_heads_ / ShardsOf(qkv), head_dim_);
    rotation_.CheckShapes({"qkv", true, ShapesOfParts(qkv)[0], inputs[0].dtype},
                          FrequenciesAndIds(inputs));
  }

  void CheckDTypes(const Inputs& inputs) const override {
    RequireUpToFloat32(inputs[0]);
    CheckWeightDTypes(inputs);
    CheckAngleDTypes(inputs[0], FrequenciesAndIds(inputs), /*ids_may_be_real=*/true);
  }

  Shapes OutputShapes(const Inputs& inputs) const override {
    return ShapesOfParts(inputs[0].shape);
  }

  // What is normalised together is never sharded, so qkv's last dimension is cut only between
  // groups.
  Alignment Align(const Inputs& inputs) const override {
    const Shape &qkv = inputs[0].shape, q = ShapesOfParts(qkv)[0];
    const AngleInputs<Input> angles = FrequenciesAndIds(inputs);
    Alignment::Labels of_qkv, of_parts = rotation_.LabelsOfTokens(q, angles);
    for (const auto& [dim, label] : of_parts) of_qkv[PackedDim(dim)] = label;
    const auto is_per_head = [&](const Input& weight) { return weight.shape[0] == head_dim_; };
    if (is_grouped_ && IsKnown(qkv[-1]) &&
        std::all_of(&inputs[1], &inputs[1 + Weights()], is_per_head)) {
      of_qkv[qkv.rank() - 1] = of_parts[rotation_.layout.heads] = kFirstHeadsLabel;
    }
    Alignment alignment{{of_qkv}, {kMaxParts, of_parts}, {{kFirstHeadsLabel, kv_heads_}}};
    alignment.inputs.resize(inputs.size());
    alignment.inputs.back() = rotation_.LabelsOf(inputs.back(), q, angles);
    return alignment;
  }

 private:
  void Parse() override {
    RotatingOp::Parse();
    rotation_.Parse();
    may_be_shard_ = packing_ == "grouped_shards";
    is_grouped_ = may_be_shard_ || packing_ == "grouped";
    Require(is_grouped_ || packing_ == "concat", "packing must be concat or grouped, got '",
            packing_, "'");
    Require(std::min(heads_, kv_heads_) >= 1 && std::max(heads_, kv_heads_) <= kMaxHeadExtent,
            "num_heads and num_kv_heads must be from 1 to ", kMaxHeadExtent, ", got ", heads_,
            " and ", kv_heads_);
    Require(!is_grouped_ || heads_ % kv_heads_ == 0,
            "num_heads must be a multiple of num_kv_heads, ", kv_heads_, ", to be grouped, got ",
            heads_);
    Require(head_dim_ >= 2 && head_dim_ <= kMaxNormWidth, "head_dim must be from 2 to ",
            kMaxNormWidth, ", got ", head_dim_);
  }

  size_t FirstWeight() const override { return 1; }

  int64_t Width() const { return (heads_ + int64_t{2} * kv_heads_) * head_dim_; }

  // If qkv is one of several equal shards of whole groups, how many those are. Else 1.
  int64_t ShardsOf(const Shape& qkv) const {
    if (!may_be_shard_ || qkv[-1] <= 0 || Width() % qkv[-1] != 0) return 1;
    return kv_heads_ % (Width() / qkv[-1]) == 0 ? Width() / qkv[-1] : 1;
  }

  Shapes ShapesOfParts(const Shape& qkv) const {
    const auto with_heads = [&](int64_t heads) {
      std::vector<int64_t> dims = common::vectorize(qkv.dims);
      dims.back() = head_dim_;
      dims.insert(dims.begin() + rotation_.layout.heads, heads / ShardsOf(qkv));
      return Shape{common::make_ddim(dims)};
    };
    const Shape k = with_heads(kv_heads_);
    return {with_heads(heads_), k, k};
  }

  // The dimension of qkv that runs along this one of the outputs.
  int PackedDim(int dim) const { return dim > rotation_.layout.heads ? dim - 1 : dim; }

  Work RotationOf(const Tensors& inputs, const Tensors& y,
                  const Tensors& x_gradients) const override {
    const Layout& layout = rotation_.layout;
    const Walk packed{PackedDim(layout.batch), PackedDim(layout.seq), kNoDim};
    const int64_t groups = is_grouped_ ? y[1].dims()[layout.heads] : 1;
    int64_t start = 0;  // Of a part's heads in each group.
    const auto heads_in = [&](const Tensor& qkv) {
      View view{ElementOf(qkv, start), packed.ViewOf(qkv).strides};
      view.strides.head = head_dim_;
      view.strides.group = Shape{qkv.dims()}[-1] / groups;
      return view;
    };
    Work work = rotation_.WorkOf(inputs[0], {y[0].dims()}, FrequenciesAndIds(inputs));
    for (int i = 0; i < kMaxParts; ++i) {
      Part& part = work.parts[i];
      part =
          Part::Of(heads_in(inputs[0]), layout.ViewOf(y[i]), y[i].dims()[layout.heads], head_dim_);
      part.heads_per_group = part.heads / groups;
      part.y.strides.group = part.y.strides.head * part.heads_per_group;
      part.rotates = i < 2;
      if (!x_gradients.empty()) part.x_gradient = heads_in(x_gradients[0]);
      start += int64_t{part.heads_per_group} * head_dim_;
    }
    return work;
  }

  // "concat", "grouped", or "grouped_shards" where qkv is distributed. Only with the last may qkv
  // hold fewer groups than the head counts say.
  std::string packing_ = "concat";
  int heads_ = 0;
  int kv_heads_ = 0;
  int head_dim_ = 0;
  Rotation rotation_;

  bool is_grouped_ = false;
  bool may_be_shard_ = false;
};

// Saved programs fix an op's attributes, so one more makes another op.
class SplitQkvWithOffset : public SplitQkv {
 public:
  Attributes DeclareAttributes() override {
    return Joined(SplitQkv::DeclareAttributes(), {{"weight_offset", &weight_offset_}});
  }
};

Schema SchemaOf(int weights, const std::string& name = "fused_rope_split_qkv_") {
  const Names angles{"frequencies" + kOptional, "position_ids" + kOptional};
  return WithWeights(weights, {name, {"qkv"}, angles, {"q", "k", "v"}});
}

[[maybe_unused]] const bool kDefined[] = {
    Define<SplitQkv>(SchemaOf(0)),
    Define<SplitQkv>(SchemaOf(1)),
    Define<SplitQkv>(SchemaOf(2)),
    Define<SplitQkvWithOffset>(SchemaOf(1, "fused_rope_split_qkv_offset_")),
    Define<SplitQkvWithOffset>(SchemaOf(2, "fused_rope_split_qkv_offset_")),
};

}  // namespace
}  // namespace fused_rope
