// FlashInfer's step before attention, from the headers in its wheel. q, k and v are slices of one
// [tokens, (q_heads + 2 * kv_heads) * dim] projection, and all tokens belong to one request.
#define ENABLE_BF16 1
#include "flashinfer/norm.cuh"
#include "flashinfer/page.cuh"
#include "flashinfer/pos_enc.cuh"

using T = __nv_bfloat16;

// With weights it takes four kernels, which pass k through `k_out`. Without, one.
extern "C" int append(T* qkv, T* q_out, T* k_out, T* k_cache, T* v_cache, T* q_weight, T* k_weight,
                      float* cos_sin, int32_t* ids, int32_t* blocks, int32_t* bounds,
                      int32_t* requests, int64_t tokens, int64_t q_heads, int64_t kv_heads,
                      int64_t dim, int64_t page, cudaStream_t stream) {
  const size_t q_row = q_heads * dim, k_row = kv_heads * dim, row = q_row + 2 * k_row;
  T *k = qkv + q_row, *v = k + k_row;
  const flashinfer::paged_kv_t<T, int32_t> cache(kv_heads, page, dim, 1,
                                                 flashinfer::QKVLayout::kNHD, k_cache, v_cache,
                                                 blocks, bounds, nullptr);
  if (!q_weight) {
    return flashinfer::RopeQuantizeAppendPagedKVCache<T, int32_t, int32_t, T>(
        qkv, k, nullptr, nullptr, v, q_out, nullptr, cache, requests, ids, cos_sin, ids, tokens,
        q_heads, kv_heads, dim, 0, row, dim, 0, 0, q_row, dim, 0, 0, row, dim, 0, 0, row, dim, 1, 1,
        false, false, stream);
  }
  using flashinfer::norm::QKRMSNorm;
  int status = QKRMSNorm(qkv, q_weight, q_out, tokens, q_heads, dim, row, dim, q_row, dim, 1e-6f,
                         false, stream);
  status |= QKRMSNorm(k, k_weight, k_out, tokens, kv_heads, dim, row, dim, k_row, dim, 1e-6f, false,
                      stream);
  status |= flashinfer::BatchQKApplyRotaryPosIdsCosSinCache(
      q_out, k_out, q_out, k_out, cos_sin, ids, tokens, q_heads, kv_heads, dim, dim, q_row, dim,
      k_row, dim, q_row, dim, k_row, dim, false, stream);
  return status | flashinfer::AppendPagedKVCache(cache, k_out, v, requests, ids, tokens, k_row, dim,
                                                 row, dim, stream);
}
