#include "custom_ops/compat/views.h"

#include "custom_ops/compat/dense.h"
#include "custom_ops/compat/undeclared.h"
#include "custom_ops/core/errors.h"

namespace fused_rope {
namespace {

// Shares the memory and the history, but has extents and strides of its own.
Tensor Alias(const Tensor& tensor) {
  Tensor alias = tensor;
  alias.set_impl(std::make_shared<Dense>(Dense::Of(tensor)));
  return alias;
}

// Part of another allocation. Hooks on saved tensors bring back memory and not an offset into it,
// so a span must start its own.
class Borrowed : public phi::Allocation {
 public:
  Borrowed(std::shared_ptr<phi::Allocation> whole, size_t offset, size_t bytes)
      : Allocation(static_cast<char*>(whole->ptr()) + offset, bytes, whole->place()),
        whole_(std::move(whole)),
        offset_(offset) {}

#if FUSED_ROPE_PADDLE_MOVES_MEMORY
  // Paddle's compaction may have moved the whole allocation since forward.
  void* ptr() const noexcept override { return static_cast<char*>(whole_->ptr()) + offset_; }
#endif

 private:
  std::shared_ptr<phi::Allocation> whole_;
  [[maybe_unused]] size_t offset_;
};

// It poses as a deleter, because that is the one thing that a shared pointer carries along.
struct ViewCarrier {
  std::shared_ptr<phi::TensorBase> span, view;
  void operator()(phi::TensorBase*) const {}
};

}  // namespace

bool IsContiguous(const Tensor& dense) { return Dense::MetaOf(dense).is_contiguous(); }
bool HasOffset(const Tensor& dense) { return Dense::MetaOf(dense).offset != 0; }

Geometry Geometry::Of(const Tensor& view) {
  Geometry geometry{view.dims(), view.strides()};
  for (int dim = 0; dim < view.dims().size(); ++dim) {
    const int64_t reach = geometry.strides[dim] * (geometry.dims[dim] - 1);
    geometry.first -= std::min<int64_t>(reach, 0);
    geometry.size += std::abs(reach);
  }
  return geometry;
}

Tensor SpanOf(const Tensor& view) {
  const Geometry geometry = Geometry::Of(view);
  const size_t element_bytes = phi::SizeOf(view.dtype());
  Tensor span = Alias(view);
  auto& holder = Dense::HolderOf(span);
  const size_t offset = Dense::MetaOf(view).offset - geometry.first * element_bytes;
  holder = std::make_shared<Borrowed>(holder, offset, geometry.size * element_bytes);
  Dense::MetaOf(span) = phi::DenseTensorMeta(view.dtype(), {geometry.size});
  return span;
}

Tensor ViewOf(const Tensor& span, const Geometry& geometry) {
  Require(HoldsData(span) && span.numel() == geometry.size && IsContiguous(span),
          "a hook on saved tensors must give back what it was given");
  Tensor view = Alias(span);
  phi::DenseTensorMeta& meta = Dense::MetaOf(view);
  meta.dims = geometry.dims;
  meta.strides = geometry.strides;
  meta.offset += geometry.first * phi::SizeOf(span.dtype());
  return view;
}

Tensor WrapInSpan(const Tensor& view) {
  Tensor span = SpanOf(view);
  span.set_impl({span.impl().get(), ViewCarrier{span.impl(), view.impl()}});
  return span;
}

Tensor UnwrapView(const Tensor& tensor) {
  const auto* carrier = std::get_deleter<ViewCarrier>(tensor.impl());
  return carrier ? Tensor(carrier->view) : tensor;
}

Tensor ContiguousCopy(const Tensor& view, const Device&) {
  Tensor copy = Alias(view);
  paddle::experimental::CheckAndTrans2Contiguous(&Dense::Of(copy));
  return copy;
}

}  // namespace fused_rope
