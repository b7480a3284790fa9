// FlashInfer's kernels, from the header in its wheel.
#include "flashinfer/pos_enc.cuh"

using T = ELEMENT;

// Contiguous [tokens, heads, dim] operands. Without a cache it rotates from a base of 10000.
extern "C" int rotate(T* q, T* k, T* q_out, T* k_out, float* cache, int32_t* ids, int64_t tokens,
                      int64_t q_heads, int64_t k_heads, int64_t dim, int64_t adjacent,
                      cudaStream_t stream) {
  const size_t q_token = q_heads * dim, k_token = k_heads * dim;
  if (cache) {
    return flashinfer::BatchQKApplyRotaryPosIdsCosSinCache(
        q, k, q_out, k_out, cache, ids, tokens, q_heads, k_heads, dim, dim, q_token, dim, k_token,
        dim, q_token, dim, k_token, dim, adjacent, stream);
  }
  return flashinfer::BatchQKApplyRotaryPosIds(q, k, q_out, k_out, ids, tokens, q_heads, k_heads,
                                              dim, dim, q_token, dim, k_token, dim, q_token, dim,
                                              k_token, dim, adjacent, 1.0f, 10000.0f, stream);
}
