// FlashInfer's kernel, from the header in its wheel.
#include "flashinfer/pos_enc.cuh"

using T = __nv_bfloat16;

// Contiguous [tokens, heads, dim] operands, in the half pairing.
extern "C" int rotate(T* q, T* k, T* q_out, T* k_out, float* cache, int32_t* ids, int64_t tokens,
                      int64_t q_heads, int64_t k_heads, int64_t dim, cudaStream_t stream) {
  const size_t q_token = q_heads * dim, k_token = k_heads * dim;
  return flashinfer::BatchQKApplyRotaryPosIdsCosSinCache(
      q, k, q_out, k_out, cache, ids, tokens, q_heads, k_heads, dim, dim, q_token, dim, k_token,
      dim, q_token, dim, k_token, dim, false, stream);
}
