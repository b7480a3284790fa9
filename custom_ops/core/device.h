// Runs kernels on the CPU or a GPU. This is the only glue that knows about CUDA.
#pragma once

#include "custom_ops/kernels/constant.h"
#include "custom_ops/kernels/packed_positions.h"
#include "custom_ops/kernels/softmax.h"
#include "custom_ops/kernels/work.h"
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
  bool IsCapturing() const;  // Whether the stream is captured into a CUDA graph.
  void Wait() const;         // Waits for all that is queued on the stream.

  // Takes a seed from the device's generator, and advances that.
  uint64_t DrawSeed() const;

  // On a GPU these only queue work, on Paddle's current stream.
  void Run(const Work& work) const;
  void RunBackward(const Work& work, const Scratch& scratch) const;
  void SumHeads(const Work& work) const;
  void Run(const ConstantParams& params) const;
  void Run(const PackedPositionsParams& params) const;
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
