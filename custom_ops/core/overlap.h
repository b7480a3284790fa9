// Whether views may be overwritten in place.
#pragma once

#include "custom_ops/core/tensors.h"

namespace fused_rope {

// False if two of the elements may share memory.
bool ElementsAreDistinct(const Tensor& tensor);
bool ElementsAreDistinct(const Tensor& a, const Tensor& b);

}  // namespace fused_rope
