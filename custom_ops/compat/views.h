// Paddle copies every view, and every strided gradient, before a custom op sees it. So a view
// travels as its span: the contiguous stretch of memory from its first byte to its last.
#pragma once

#include "custom_ops/core/device.h"
#include "custom_ops/core/tensors.h"

namespace fused_rope {

bool IsContiguous(const Tensor& dense);
bool HasOffset(const Tensor& dense);

// How a view lies in its span.
struct Geometry {
  common::DDim dims;
  common::DDim strides;
  int64_t first = 0;  // The index of the view's first element. Reversed dimensions lie before it.
  int64_t size = 1;   // Of the span.

  // The view must not be empty.
  static Geometry Of(const Tensor& view);
};

// A span has the view's history, and notices the same writes in place. It is real data, so a hook
// on saved tensors may copy it or move it to another device and back.
Tensor SpanOf(const Tensor& view);
Tensor ViewOf(const Tensor& span, const Geometry& geometry);

// A gradient's geometry is not known beforehand, so it travels as a span that remembers its view.
Tensor WrapInSpan(const Tensor& view);
Tensor UnwrapView(const Tensor& tensor);

// The copy has the view's history. Paddle launches the copy on whichever card is current, so this
// asks for the Device that has selected the view's.
Tensor ContiguousCopy(const Tensor& view, const Device& selected);

}  // namespace fused_rope
