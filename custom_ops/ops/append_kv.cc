// Normalises and rotates q and k, and stores k and v in paged caches. Paddle does not know that the
// caches change, so this is for eager calls on plain tensors only.
#include <algorithm>
#include <cmath>
#include <vector>

#include "custom_ops/core/overlap.h"
#include "custom_ops/ops/rotating_op.h"

namespace fused_rope {
namespace {

enum InputIndex { kQ, kK, kV, kKCache, kVCache, kSlots, kQWeight };

constexpr Walk kCacheWalk{0, 1, 2};  // [blocks, page, heads, head_dim].
constexpr int64_t kMaxSlots = INT32_MAX;

class AppendKv : public RotatingOp {
 public:
  Attributes DeclareAttributes() override {
    return Joined(rotation_.Declare(), {{"head_dim", &head_dim_},
                                        {"eps", &eps_},
                                        {"weight_offset", &weight_offset_},
                                        {"k_scale", &k_scale_},
                                        {"v_scale", &v_scale_},
                                        {"float8", &float8_name_}});
  }

  Access AccessTo(size_t i) const override {
    return i == kKCache || i == kVCache ? Access::kOverwrite : RotatingOp::AccessTo(i);
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Layout& layout = rotation_.layout;
    const Input &q = inputs[kQ], &v = inputs[kV];
    layout.CheckOperand(q, q);
    Require(q.shape[-1] == head_dim_ && head_dim_ <= kMaxNormWidth, q.name,
            " must have the layer's head_dim, ", head_dim_, ", of at most ", kMaxNormWidth,
            ", got shape ", q.shape);
    layout.CheckOperand(inputs[kK], q);
    Input as_wide_as_q = v;  // v's heads may have another width.
    if (v.shape.rank() == layout.rank) as_wide_as_q.shape.dims[layout.rank - 1] = head_dim_;
    layout.CheckOperand(as_wide_as_q, q);
    Require(v.shape[-1] <= kMaxNormWidth, v.name, " must have at most ", kMaxNormWidth,
            " elements in a head, got shape ", v.shape);
    rotation_.CheckShapes(q, FrequenciesAndIds(inputs));

    CheckCache(inputs[kKCache], inputs[kK], inputs[kKCache]);
    CheckCache(inputs[kVCache], v, inputs[kKCache]);
    const int64_t batch = layout.BatchOf(q.shape), seq = q.shape[layout.seq];
    const Shape& slots = inputs[kSlots].shape;
    Require(MayEqual(slots, {{batch, seq}}) || MayEqual(slots, {{batch * seq}}),
            "slots must have shape [", batch, ", ", seq, "] or [", batch * seq, "], got ", slots);
    CheckWeightShapes(inputs, q.shape[layout.heads], inputs[kK].shape[layout.heads], head_dim_);
  }

  void CheckDTypes(const Inputs& inputs) const override {
    const Input& q = inputs[kQ];
    RequireUpToFloat32(q);
    CheckOperandDTypes(inputs, 3);
    for (const Input& cache : {inputs[kKCache], inputs[kVCache]}) {
      Require<TypeError>(cache.dtype == q.dtype || cache.dtype == float8_, cache.name,
                         " must have q's dtype, ", q.dtype, ", or be float8_e4m3fn, got ",
                         cache.dtype);
    }
    RequireInteger(inputs[kSlots]);
    CheckWeightDTypes(inputs);
    CheckAngleDTypes(q, FrequenciesAndIds(inputs), /*ids_may_be_real=*/true);
  }

  Alignment Align(const Inputs& inputs) const override {
    return {std::vector<Alignment::Labels>(inputs.size()), {{}}};
  }

  void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const override {
    RequireCachesApart(inputs);
    if (!HasElements({inputs.begin(), inputs.begin() + kKCache})) return;
    const Work work = WorkOf(inputs, outputs);
    // Reading a GPU's slots would make the host wait, so there the kernel skips the bad ones.
    if (!device.is_gpu()) CheckSlots(work);
    device.Run(work);
  }

 private:
  void Parse() override {
    RotatingOp::Parse();
    rotation_.Parse();
    Require(std::isfinite(k_scale_), "k_scale must be finite in float32, got ", k_scale_);
    Require(std::isfinite(v_scale_), "v_scale must be finite in float32, got ", v_scale_);
    float8_ = ParseFloat8(float8_name_);
  }

  size_t FirstWeight() const override { return kQWeight; }
  size_t Weights() const override { return 2; }

  void CheckCache(const Input& cache, const Input& x, const Input& first) const {
    const int64_t heads = x.shape[rotation_.layout.heads];
    const Shape& shape = cache.shape;
    Require(shape.rank() == 4 && shape[2] == heads && shape[3] == x.shape[-1], cache.name,
            " must have shape [blocks, page, ", heads, ", ", x.shape[-1], "], got ", shape);
    Require(shape[0] == first.shape[0] && shape[1] == first.shape[1], cache.name,
            " must have the blocks and page of ", first.name, ", ", first.shape, ", got ", shape);
    Require(shape[1] >= 1 && shape[0] <= kMaxSlots / shape[1], cache.name,
            " must have pages that are not empty, and at most ", kMaxSlots, " slots, got shape ",
            shape);
  }

  void RequireCachesApart(const Tensors& inputs) const {
    for (const size_t cache : {kKCache, kVCache}) {
      Require(ElementsAreDistinct(inputs[cache]), names()[cache],
              " must not overlap itself, got strides [", inputs[cache].strides(), "] for shape ",
              Shape{inputs[cache].dims()});
      for (size_t i = 0; i < inputs.size(); ++i) {
        Require(i == cache || !inputs[i].defined() || ElementsAreDistinct(inputs[cache], inputs[i]),
                names()[cache], " must not overlap ", names()[i],
                ", got views that may share memory");
      }
    }
  }

  static void CheckSlots(const Work& work) {
    std::vector<int64_t> taken;
    for (uint32_t batch = 0; batch < work.batch; ++batch) {
      for (uint32_t seq = 0; seq < work.seq; ++seq) {
        const int64_t slot = work.paging.SlotOf({batch, seq});
        Require(slot < work.paging.capacity, "slots must be below ", work.paging.capacity,
                ", the caches' blocks * page, got ", slot, " at batch ", batch, ", token ", seq);
        if (slot >= 0) taken.push_back(slot);
      }
    }
    std::sort(taken.begin(), taken.end());
    const auto twice = std::adjacent_find(taken.begin(), taken.end());
    if (twice == taken.end()) return;
    Raise("slots must all differ, or be negative for padding, got ", *twice, " twice");
  }

  static Paging PagingOf(const Tensor& slots, const Tensor& cache, int64_t seq) {
    const int last = slots.dims().size() - 1;
    const uint32_t page = cache.dims()[1];
    return {DataOf(slots),
            slots.dtype() == DataType::INT64,
            StrideOf(slots, 0) * (last == 0 ? seq : 1),
            StrideOf(slots, last),
            page,
            static_cast<uint32_t>(cache.dims()[0] * page)};
  }

  Work RotationOf(const Tensors& inputs, const Tensors& outputs, const Tensors&) const override {
    const Layout& layout = rotation_.layout;
    const Tensor& q = inputs[kQ];
    Work work = rotation_.WorkOf(q, {q.dims()}, FrequenciesAndIds(inputs));
    work.paging = PagingOf(inputs[kSlots], inputs[kKCache], work.seq);
    for (const int i : {kQ, kK, kV}) {
      const Tensor &x = inputs[i], &y = i == kQ ? outputs[0] : inputs[kKCache + i - kK];
      Part& part = work.parts[i];
      part = Part::Of(layout.ViewOf(x), i == kQ ? layout.ViewOf(y) : kCacheWalk.ViewOf(y),
                      x.dims()[layout.heads], x.dims()[layout.rank - 1]);
      part.rotates = i != kV;
      part.scale = i == kK ? k_scale_ : i == kV ? v_scale_ : 1;
      part.y_is_paged = i != kQ;
      part.y_is_float8 = y.dtype() != q.dtype();
    }
    return work;
  }

  Rotation rotation_;
  int head_dim_ = 0;
  float k_scale_ = 1;
  float v_scale_ = 1;
  std::string float8_name_;  // For ParseFloat8: the other dtype that a cache may have.

  DataType float8_ = DataType::UNDEFINED;
};

[[maybe_unused]] const bool kDefined = Define<AppendKv>(
    {"fused_rope_append_kv",
     {},
     {"q", "k", "v", "k_cache", "v_cache", "slots", "q_weight" + kOptional, "k_weight" + kOptional,
      "frequencies" + kOptional, "position_ids" + kOptional},
     {"q_out"},
     kReadsViews});

}  // namespace
}  // namespace fused_rope
