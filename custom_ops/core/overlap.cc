#include "custom_ops/core/overlap.h"

#include <algorithm>
#include <vector>

#include "custom_ops/compat/views.h"

namespace fused_rope {
namespace {

struct Extent {
  int64_t stride;  // In bytes.
  int64_t size;
};

// The dimensions that move, smallest step first. The bytes of an element come before them all.
std::vector<Extent> ExtentsOf(const Tensor& tensor) {
  const int64_t element_bytes = phi::SizeOf(tensor.dtype());
  std::vector<Extent> extents{{1, element_bytes}};
  for (int dim = 0; dim < tensor.dims().size(); ++dim) {
    if (tensor.dims()[dim] > 1) {
      extents.push_back({std::abs(tensor.strides()[dim]) * element_bytes, tensor.dims()[dim]});
    }
  }
  std::sort(extents.begin(), extents.end(), [](Extent a, Extent b) { return a.stride < b.stride; });
  return extents;
}

intptr_t LowestAddressOf(const Tensor& tensor) {
  return reinterpret_cast<intptr_t>(ElementOf(tensor, -Geometry::Of(tensor).first));
}

// The bytes that the dimensions with steps below `period` span; -1 if a longer step is not a
// multiple of `period`.
int64_t SpanWithin(const std::vector<Extent>& extents, int64_t period) {
  int64_t span = 1;
  for (const auto [stride, size] : extents) {
    if (stride >= period && stride % period != 0) return -1;
    if (stride < period) span += stride * (size - 1);
  }
  return span;
}

}  // namespace

bool ElementsAreDistinct(const Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  int64_t span = 1;
  for (const auto [stride, size] : ExtentsOf(tensor)) {
    if (stride < span) return false;
    span += stride * (size - 1);
  }
  return true;
}

// Slices of one packed projection interleave. They are apart if, for some period, each keeps to
// its own part of every period. An endless period covers tensors that do not interleave.
bool ElementsAreDistinct(const Tensor& a, const Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return true;
  const int64_t distance = LowestAddressOf(b) - LowestAddressOf(a);
  if (distance < 0) return ElementsAreDistinct(b, a);
  const std::vector<Extent> of_a = ExtentsOf(a), of_b = ExtentsOf(b);
  const auto apart = [&](int64_t period) {
    const int64_t span_a = SpanWithin(of_a, period), span_b = SpanWithin(of_b, period);
    return span_a > 0 && span_b > 0 && span_a <= distance % period &&
           span_b <= period - distance % period;
  };
  const auto apart_by = [&](Extent extent) { return extent.stride > 0 && apart(extent.stride); };
  return apart(INT64_MAX) || std::any_of(of_a.begin(), of_a.end(), apart_by) ||
         std::any_of(of_b.begin(), of_b.end(), apart_by);
}

}  // namespace fused_rope
