// What the benchmark needs of the GPU, behind a C interface. Each returns a cudaError_t.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "custom_ops/kernels/cuda/launch.cu"  // The copy is launched as the ops' kernels are.

namespace {

template <typename T>
__global__ void Fill(T* data, int64_t count, uint64_t seed) {
  for (int64_t i = blockIdx.x * 256 + threadIdx.x; i < count; i += gridDim.x * 256) {
    uint64_t hash = (i + (seed << 40)) * 0x9e3779b97f4a7c15;
    hash = (hash ^ (hash >> 31)) * 0xbf58476d1ce4e5b9;
    data[i] = static_cast<T>(static_cast<int32_t>(hash >> 32) * 0x1p-31f);
  }
}

// Reads, where a memset would leave dirty lines for the next kernel to write back.
__global__ void Sweep(uint4* data, int64_t count) {
  uint32_t sum = 0;
  for (int64_t i = blockIdx.x * 256 + threadIdx.x; i < count; i += gridDim.x * 256) {
    sum += data[i].x;
  }
  if (sum == 1) data->y = sum;
}

__global__ void Copy(uint4* to, const uint4* from, int64_t count) {
  fused_rope::cuda::AwaitEarlierKernels();
  const int64_t i = blockIdx.x * int64_t{256} + threadIdx.x;
  if (i < count) to[i] = from[i];
}

cudaEvent_t start, stop;

}  // namespace

extern "C" {

// Uniform in [-1, 1). `kind` is 0 for float16, 1 for bfloat16 and 2 for float32.
int fill(void* data, int64_t count, int64_t kind, int64_t seed) {
  cudaDeviceSynchronize();
  if (kind == 0) Fill<<<2048, 256>>>(static_cast<__half*>(data), count, seed);
  if (kind == 1) Fill<<<2048, 256>>>(static_cast<__nv_bfloat16*>(data), count, seed);
  if (kind == 2) Fill<<<2048, 256>>>(static_cast<float*>(data), count, seed);
  return cudaDeviceSynchronize();
}

int copy(void* to, const void* from, int64_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

// Launched as the ops' kernels are, so that overlapping the launch before favours neither.
int copy_by_kernel(uint4* to, const uint4* from, int64_t bytes, cudaStream_t stream) {
  const int64_t count = bytes / sizeof(uint4);
  const fused_rope::plan::Dim3 grid{static_cast<uint32_t>((count + 255) / 256)};
  fused_rope::cuda::LaunchKernel(Copy, {{}, grid, {256}}, stream, to, from, count);
  return cudaGetLastError();
}

int read_rows(void* to, const void* from, int64_t rows, int64_t row_bytes, int64_t pitch) {
  cudaDeviceSynchronize();
  return cudaMemcpy2D(to, row_bytes, from, pitch, row_bytes, rows, cudaMemcpyDeviceToHost);
}

// The sweep empties the cache, and keeps the GPU busy while the host submits what is timed.
int start_timer(void* scratch, int64_t bytes, cudaStream_t stream) {
  if (!start) {
    cudaEventCreate(&start);
    cudaEventCreate(&stop);
  }
  Sweep<<<2048, 256, 0, stream>>>(static_cast<uint4*>(scratch), bytes / sizeof(uint4));
  return cudaEventRecord(start, stream);
}

int stop_timer(float* milliseconds, cudaStream_t stream) {
  cudaEventRecord(stop, stream);
  const cudaError_t status = cudaEventSynchronize(stop);
  return status != cudaSuccess ? status : cudaEventElapsedTime(milliseconds, start, stop);
}
}
