// Runs kernels on the CPU or a GPU. This is the only glue that knows about CUDA.
#pragma once

#include "custom_ops/kernels/constant.h"
#include "custom_ops/kernels/norm_rotate.h"
#include "custom_ops/kernels/packed_positions.h"
#include "custom_ops/kernels/rotate.h"
#include "custom_ops/kernels/softmax.h"
#include "custom_ops/kernels/sum_heads.h"
#include "custom_ops/kernels/table_gradients.h"
#include "paddle/phi/api/include/tensor.h"

namespace fused_rope {

// Makes its GPU current while it lives.
class Device {
 public:
  // Where an op on this tensor runs: for pinned memory, on the current GPU. Raises for a device
  // that this build cannot use.
  static phi::Place PlaceFor(const paddle::Tensor& tensor, const char* name);

  explicit Device(const phi::Place& place);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  const phi::Place& place() const { return place_; }
  int gpu() const { return gpu_; }  // -1 for the CPU.
  bool is_gpu() const { return gpu_ >= 0; }
  bool IsCapturing() const;  // Into a CUDA graph.
  void Wait() const;         // For all that is queued on the stream.

  // From the device's generator, which it advances.
  uint64_t DrawSeed() const;

  // On a GPU these only queue work, on Paddle's current stream.
  void Run(const RotateParams& params) const;
  void RunBackward(const TableGradientParams& params, const Scratch& scratch) const;
  void Run(const ConstantParams& params) const;
  void Run(const SumHeadsParams& params) const;
  void Run(const PackedPositionsParams& params) const;
  void Run(const NormRotateParams& params) const;
  void RunBackward(const NormRotateParams& params, const Scratch& scratch) const;
  void Run(const SoftmaxParams& params) const;
  void RunBackward(const SoftmaxParams& params, const Scratch& scratch) const;
  void FillWithZeros(paddle::Tensor& contiguous) const;

 private:
  phi::Place place_;
  int gpu_ = -1;
  int previous_gpu_ = -1;
  CUstream_st* stream_ = nullptr;
};

}  // namespace fused_rope
