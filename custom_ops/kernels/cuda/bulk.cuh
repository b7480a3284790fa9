// The copy engine of sm_90 and later, with which one thread moves a whole run of 16-byte vectors.
// Without Card::has_bulk_copies, all of this does nothing.
#pragma once

#include "custom_ops/kernels/cuda/launch.cuh"

namespace fused_rope::cuda {

#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12000
#define FUSED_ROPE_BULK_ASM(...) asm volatile(__VA_ARGS__ : "memory")
#else
#define FUSED_ROPE_BULK_ASM(...)
#endif

// For sm_120, a copy to the cluster's memory becomes a call into the driver. Toolkits before 12.8
// have no other kind, and no such card.
#if CUDART_VERSION >= 12080
#define FUSED_ROPE_BLOCK_MEMORY "shared::cta"
#else
#define FUSED_ROPE_BLOCK_MEMORY "shared::cluster"
#endif

__device__ inline uint32_t SharedAddress(const void* shared) {
  return __cvta_generic_to_shared(shared);
}

// To L2, the whole vectors that lie within these bytes.
__device__ inline void PrefetchRun(const void* start, uint32_t bytes) {
  const uint32_t skipped = -reinterpret_cast<uintptr_t>(start) % sizeof(uint4);
  if (bytes < skipped + sizeof(uint4)) return;
  FUSED_ROPE_BULK_ASM(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(static_cast<const char*>(start) + skipped),
      "r"((bytes - skipped) & ~15u));
}

// One warp's loads into shared memory, where this lives too. All its threads call Open and Await.
class BulkLoads {
 public:
  __device__ void Open() {
    if (threadIdx.x % kWarpThreads == 0) {
      FUSED_ROPE_BULK_ASM(
          "mbarrier.init.shared::cta.b64 [%0], 32; fence.proxy.async.shared::cta;" ::"r"(
              SharedAddress(this)));
    }
    __syncwarp();
  }

  __device__ void Start(void* shared, const void* global, uint32_t bytes) {
    FUSED_ROPE_BULK_ASM(
        "mbarrier.expect_tx.shared::cta.b64 [%0], %3;"
        "cp.async.bulk." FUSED_ROPE_BLOCK_MEMORY
        ".global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(SharedAddress(this)),
        "r"(SharedAddress(shared)), "l"(global), "r"(bytes));
  }

  __device__ void Await() {
    FUSED_ROPE_BULK_ASM(
        "{ .reg .pred done; mbarrier.arrive.shared::cta.b64 _, [%0];"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0; @!done bra again; }" ::"r"(
            SharedAddress(this)));
  }

 private:
  uint64_t barrier_;
};

// Each thread that wrote shared memory calls this, before the barrier that precedes a BulkStore.
__device__ inline void PublishToCopyEngine() {
  FUSED_ROPE_BULK_ASM("fence.proxy.async.shared::cta;" ::);
}

__device__ inline void BulkStore(void* global, const void* shared, uint32_t bytes) {
  FUSED_ROPE_BULK_ASM("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
                      "r"(SharedAddress(shared)), "r"(bytes));
}

// Until the thread's stores have read shared memory, which goes with the block.
__device__ inline void AwaitBulkStores() {
  FUSED_ROPE_BULK_ASM("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::);
}

#undef FUSED_ROPE_BLOCK_MEMORY
#undef FUSED_ROPE_BULK_ASM

}  // namespace fused_rope::cuda
