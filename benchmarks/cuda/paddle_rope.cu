// Paddle's own kernel, from the header in its wheel, launched as its op launches it.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <limits>

using gpuStream_t = cudaStream_t;
#include "paddle/phi/kernels/fusion/gpu/fused_rope_utils.h"

using T = __nv_bfloat16;

// One contiguous [batch, seq, heads, dim] operand, in the half pairing.
extern "C" int rotate(const T* in, T* out, const T* cos, const T* sin, int64_t batch, int64_t seq,
                      int64_t heads, int64_t dim, int64_t backward, cudaStream_t stream) {
  using namespace phi::fusion;
  const int64_t token = heads * dim;
  FusedRopeKernelLauncher<T>(
      in, sin, cos, out, backward ? FusedRopeGradKernelImpl<T, int> : FusedRopeKernelImpl<T, int>,
      backward ? FusedRopeGradKernelImpl<T, int64_t> : FusedRopeKernelImpl<T, int64_t>, nullptr,
      true, false, heads, dim, dim, token, seq * token, dim, 1, token, seq * token, dim, 1,
      10000.0f, seq, batch, batch * seq * token, stream);
  return cudaGetLastError();
}
