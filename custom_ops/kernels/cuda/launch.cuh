// From a plan to a running kernel. Launches overlap the tail of the kernel before them, where the
// GPU can.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <sstream>
#include <tuple>
#include <utility>

#include "custom_ops/kernels/cuda/check.h"
#include "custom_ops/kernels/plan/slots.h"

namespace fused_rope::cuda {

using namespace plan;

constexpr unsigned kWholeWarp = 0xffffffff;

// Once every block has called this or ended, the next kernel's blocks may take what room there is.
__device__ inline void AdmitNextKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Every kernel that LaunchKernel starts must call this before it touches global memory.
__device__ inline void AwaitEarlierKernels(bool admits_next = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (admits_next) AdmitNextKernel();
}

// The block's dynamic shared memory, from so many bytes on, which are whole vectors.
template <typename T>
__device__ T* SharedMemory(uint32_t start = 0) {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory + start / sizeof(uint4));
}

// A graph captures an overlapping launch only from CUDA 12.3. The driver may be older still.
inline bool GraphsCanOverlap() {
  int driver;
  Check(cudaDriverGetVersion(&driver), "name the driver's version");
  return CUDART_VERSION >= 12030 && driver >= 12030;
}

// The current device's.
const Card& CurrentCard();

// `arguments` point to the kernel's. The launch's instance is not read.
void LaunchUntyped(const void* kernel, const Launch& launch, cudaStream_t stream, void** arguments);

template <typename... Args>
void LaunchKernel(void (*kernel)(Args...), const Launch& launch, cudaStream_t stream,
                  const Args&... args) {
  void* arguments[] = {const_cast<Args*>(&args)...};
  LaunchUntyped(reinterpret_cast<const void*>(kernel), launch, stream, arguments);
}

// With FUSED_ROPE_PRINT_PLANS=1, each line goes to standard error the first time that it comes.
bool PrintsPlans();
void PrintOnce(const std::string& line);

template <typename Plan>
const Plan& Printed(const Plan& plan) {
  if (!PrintsPlans()) return plan;
  std::ostringstream line;
  line << plan;
  PrintOnce(line.str());
  return plan;
}

// A listed instance, as types.
template <Kernel kKernel, int kIndex>
struct Listed {
  static constexpr Instance kInstance = kInstances.Of(kKernel).first[kIndex];
  static constexpr Tables kTables = kInstance.tables;
  using T = std::tuple_element_t<static_cast<int>(kInstance.dtype),
                                 std::tuple<__half, __nv_bfloat16, float, double>>;
  using Layout = SlotLayout<kInstance.width, kInstance.pairing>;
};

template <Kernel kKernel, typename Get, int... kIndex>
auto KernelAt(int index, const Get& get, std::integer_sequence<int, kIndex...>) {
  static const std::array kernels{get(Listed<kKernel, kIndex>{})...};
  return kernels[index];
}

// Compiles `get(Listed<kKernel, i>{})`, a pointer to a kernel, for each listed instance of kKernel.
// Returns the one for this launch.
template <Kernel kKernel, typename Get>
auto KernelFor(const Launch& launch, const Get& get) {
  return KernelAt<kKernel>(IndexOf(launch.instance), get,
                           std::make_integer_sequence<int, kInstances.Of(kKernel).size()>{});
}

}  // namespace fused_rope::cuda
