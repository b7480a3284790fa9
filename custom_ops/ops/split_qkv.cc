// qkv is the rotation's layout without its heads, and with every head in its last dimension.
#include <algorithm>

#include "custom_ops/ops/norm.h"

namespace fused_rope {
namespace {

class SplitQkv : public NormOp {
 public:
  Attributes DeclareAttributes() override {
    const Attributes own = {{"packing", &packing_},
                            {"normalised", &norm_.normalised},
                            {"num_heads", &heads_},
                            {"num_kv_heads", &kv_heads_},
                            {"head_dim", &head_dim_}};
    return Joined(Joined(NormOp::DeclareAttributes(), own), rotation_.Declare());
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Shape& qkv = inputs[0].shape;
    const int rank = rotation_.layout.rank - 1;
    Require(qkv.rank() == rank && MayEqual(qkv[-1], Width() / ShardsOf(qkv)), "qkv must have ",
            rank, " dimensions, the last of (num_heads + 2 * num_kv_heads) * head_dim = ", Width(),
            ", got shape ", qkv, ". A plain tensor under fleet takes its own rank's head counts.");
    for (size_t i = 0; i < Weights(); ++i) {
      const int64_t heads = ShapesOfParts(qkv)[PartOfWeight(i)][rotation_.layout.heads];
      CheckWeightShape(inputs[1 + i], heads, head_dim_);
    }
    rotation_.CheckShapes({"qkv", true, ShapesOfParts(qkv)[0], inputs[0].dtype}, AnglesIn(inputs));
  }

  void CheckDTypes(const Inputs& inputs) const override {
    NormOp::CheckDTypes(inputs);
    CheckAngleDTypes(inputs[0], AnglesIn(inputs), /*ids_may_be_real=*/true);
  }

  Shapes OutputShapes(const Inputs& inputs) const override {
    return ShapesOfParts(inputs[0].shape);
  }

  // What is normalised is never sharded, so qkv's last dimension may be only in whole groups.
  Alignment Align(const Inputs& inputs) const override {
    const Shape &qkv = inputs[0].shape, q = ShapesOfParts(qkv)[0];
    const AngleInputs<Input> angles = AnglesIn(inputs);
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

 protected:
  Normalisation norm_;  // But for its eps, which is NormOp's.

 private:
  void Parse() override {
    NormOp::Parse();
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
    Require(norm_.normalised.size() == Weights(), "normalised must name a part for each weight");
    norm_.Parse();
  }

  std::string InputName(size_t i) const override {
    return i >= 1 && i <= Weights() ? norm_.NameOf(i - 1) : Op::InputName(i);
  }
  int PartOfWeight(size_t weight) const override { return norm_.PartOf(weight); }

  template <typename T>
  AngleInputs<T> AnglesIn(const std::vector<T>& inputs) const {
    const T* x = &inputs[1 + Weights()];
    return {nullptr, nullptr, nullptr, IfGiven(x[0]), IfGiven(x[1])};
  }

  int64_t Width() const { return (heads_ + int64_t{2} * kv_heads_) * head_dim_; }

  // Into how many equal shards the groups must have been cut, for qkv to be one.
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

  // Which of qkv's dimensions an output's is.
  int PackedDim(int dim) const { return dim > rotation_.layout.heads ? dim - 1 : dim; }

  NormRotateParams Plan(const Tensors& inputs) const override {
    const Tensor& qkv = inputs[0];
    const Layout& layout = rotation_.layout;
    const Shapes outputs = ShapesOfParts({qkv.dims()});
    const AngleInputs<Tensor> angles = AnglesIn(inputs);
    NormRotateParams params{};
    params.batch = layout.BatchOf(outputs[0]);
    params.seq = outputs[0][layout.seq];
    params.head_dim = head_dim_;
    params.weight_offset = norm_.weight_offset;
    params.pairing = rotation_.pairing;
    params.rotary_start = rotation_.rotary_start;
    params.rotary_dim = rotation_.WidthOf(head_dim_, angles);
    params.angles = rotation_.AnglesOf(qkv.dtype(), params.rotary_dim, angles);

    const int64_t groups = is_grouped_ ? outputs[1][layout.heads] : 1;
    const auto x_stride = [&](int dim) { return dim < 0 ? 0 : StrideOf(qkv, PackedDim(dim)); };
    int64_t x_start = 0;
    for (int i = 0; i < kMaxParts; ++i) {
      Part& part = params.parts[i];
      const common::DDim y = common::stride(outputs[i].dims);
      part.heads = outputs[i][layout.heads];
      part.heads_per_group = part.heads / groups;
      part.width = head_dim_;
      part.x = ElementOf(qkv, x_start);
      part.x_strides = {x_stride(layout.batch), x_stride(layout.seq),
                        Shape{qkv.dims()}[-1] / groups, head_dim_};
      part.y.strides = {layout.batch < 0 ? 0 : y[layout.batch], y[layout.seq],
                        y[layout.heads] * part.heads_per_group, y[layout.heads]};
      part.rotates = i < 2;
      x_start += int64_t{part.heads_per_group} * head_dim_;
    }
    return params;
  }

  // "concat", "grouped", or "grouped_shards" where qkv is distributed. Only with the last may the
  // kernel get a whole fraction of the groups. Otherwise so narrow a qkv is a mistake.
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
    return Joined(SplitQkv::DeclareAttributes(), {{"weight_offset", &norm_.weight_offset}});
  }
};

Schema SchemaOf(int weights, const std::string& name = "fused_rope_split_qkv_") {
  return {name + std::to_string(weights),
          NormOp::Variables("qkv", weights),
          {"frequencies" + kOptional, "position_ids" + kOptional},
          {"q", "k", "v"}};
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
