// Kernel launches that overlap the tail of the kernel before them, where the GPU can.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "custom_ops/kernels/cuda/check.h"

namespace fused_rope::cuda {

constexpr int kWarpThreads = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

// Every kernel that LaunchKernel starts must call this before it touches global memory.
__device__ inline void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The loaded code decides, not the card: Hopper may be running PTX that was made without the wait.
inline bool KernelsAwait(const void* any_kernel) {
  enum Answer : char { kUnknown, kNo, kYes };
  constexpr int kMaxDevices = 64;
  static std::atomic<Answer> answers[kMaxDevices];
  int device;
  Check(cudaGetDevice(&device), "name the current device");
  if (device >= kMaxDevices) return false;
  if (answers[device] == kUnknown) {
    cudaFuncAttributes attributes;
    Check(cudaFuncGetAttributes(&attributes, any_kernel), "find code for this GPU in the build");
    answers[device] = attributes.ptxVersion >= 90 ? kYes : kNo;
  }
  return answers[device] == kYes;
}

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
};

template <typename... Args>
void LaunchKernel(void (*kernel)(Args...), const LaunchShape& shape, cudaStream_t stream,
                  const Args&... args) {
  constexpr bool kGraphsCanOverlap = CUDART_VERSION >= 12030;
  cudaLaunchAttribute overlap;
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes =
      kGraphsCanOverlap && KernelsAwait(reinterpret_cast<const void*>(kernel));
  const cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes,
                                  stream,     &overlap,    attributes};
  Check(cudaLaunchKernelEx(&config, kernel, args...), "launch a kernel");
}

}  // namespace fused_rope::cuda
