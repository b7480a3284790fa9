#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace fused_rope::cuda {

inline void Check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                             cudaGetErrorString(status));
  }
}

}  // namespace fused_rope::cuda
