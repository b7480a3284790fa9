// The rotation through shared memory, for heads that do not split into whole vectors.
#pragma once

#include "custom_ops/kernels/rotate.h"

namespace fused_rope::cuda {

// Returns false, and does nothing, unless the GPU has bulk copies and the data is 16-bit and lies
// in contiguous runs.
bool TryRotateStaged(const RotateParams& params, CUstream_st* stream);

}  // namespace fused_rope::cuda
