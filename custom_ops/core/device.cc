#include "custom_ops/core/device.h"

#include <cstring>

#include "custom_ops/compat/generator.h"
#include "custom_ops/core/errors.h"
#include "custom_ops/core/tensors.h"

#ifdef PADDLE_WITH_CUDA
#include "custom_ops/kernels/cuda/check.h"
#endif

namespace fused_rope {

#ifdef PADDLE_WITH_CUDA
static int CurrentGpu() {
  int gpu;
  cuda::Check(cudaGetDevice(&gpu), "name the current device");
  return gpu;
}
#endif

phi::Place Device::PlaceFor(const paddle::Tensor& tensor, const char* name) {
#ifdef PADDLE_WITH_CUDA
  if (tensor.is_gpu()) return tensor.place();
  if (tensor.is_gpu_pinned()) return phi::GPUPlace(CurrentGpu());
  constexpr char kDevices[] = "the CPU or a CUDA GPU";
#else
  constexpr char kDevices[] = "the CPU, since this build has no CUDA kernels";
#endif
  Require(tensor.is_cpu(), name, " must be on ", kDevices, ", got ", tensor.place());
  return tensor.place();
}

Device::Device(const phi::Place& place) : place_(place) {
#ifdef PADDLE_WITH_CUDA
  if (place.GetType() != phi::AllocationType::GPU) return;
  gpu_ = place.GetDeviceId();
  previous_gpu_ = CurrentGpu();
  if (gpu_ != previous_gpu_) cuda::Check(cudaSetDevice(gpu_), "select the tensor's device");
  stream_ = paddle::Tensor().stream();  // Paddle gives the current device's stream.
#endif
}

Device::~Device() {
#ifdef PADDLE_WITH_CUDA
  if (gpu_ != previous_gpu_) cudaSetDevice(previous_gpu_);  // A failure shows in the next call.
#endif
}

bool Device::IsCapturing() const {
#ifdef PADDLE_WITH_CUDA
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (is_gpu()) cuda::Check(cudaStreamIsCapturing(stream_, &status), "ask about the stream");
  return status != cudaStreamCaptureStatusNone;
#else
  return false;
#endif
}

void Device::Wait() const {
#ifdef PADDLE_WITH_CUDA
  if (is_gpu()) cuda::Check(cudaStreamSynchronize(stream_), "wait for the stream");
#endif
}

uint64_t Device::DrawSeed() const {
  const auto [seed, offset] = AdvanceGenerator(gpu_, kOffsetsPerSeed);
  return SeedOfCall(seed, offset);
}

void Device::Run(const Work& work) const {
  const bool is_plain = work.IsPlainRotation();
#ifdef PADDLE_WITH_CUDA
  if (is_gpu() && is_plain) return cuda::Rotate(work, stream_);
  if (is_gpu()) return cuda::NormRotate(work, ScratchOn(place_), stream_);
#endif
  is_plain ? cpu::Rotate(work) : cpu::NormRotate(work);
}

void Device::RunBackward(const Work& work, const Scratch& scratch) const {
  const bool of_tables = work.cos_gradient.data != nullptr;
#ifdef PADDLE_WITH_CUDA
  if (is_gpu()) {
    return of_tables ? cuda::TableGradients(work, scratch, stream_)
                     : cuda::NormRotateBackward(work, scratch, stream_);
  }
#endif
  of_tables ? cpu::TableGradients(work) : cpu::NormRotateBackward(work, scratch);
}

void Device::SumHeads(const Work& work) const {
#ifdef PADDLE_WITH_CUDA
  if (is_gpu()) return cuda::SumHeads(work, stream_);
#endif
  cpu::SumHeads(work);
}

void Device::Run(const ConstantParams& params) const {
#ifdef PADDLE_WITH_CUDA
  if (is_gpu()) return cuda::Constant(params, stream_);
#endif
  cpu::Constant(params);
}

void Device::Run(const PackedPositionsParams& params) const {
#ifdef PADDLE_WITH_CUDA
  if (is_gpu()) return cuda::PackedPositions(params, stream_);
#endif
  cpu::PackedPositions(params);
}

void Device::Run(const SoftmaxParams& params) const {
#ifdef PADDLE_WITH_CUDA
  if (is_gpu()) return cuda::Softmax(params, stream_);
#endif
  cpu::Softmax(params);
}

void Device::RunBackward(const SoftmaxParams& params, const Scratch& scratch) const {
#ifdef PADDLE_WITH_CUDA
  if (is_gpu()) return cuda::SoftmaxBackward(params, scratch, stream_);
#endif
  cpu::SoftmaxBackward(params, scratch);
}

void Device::FillWithZeros(paddle::Tensor& contiguous) const {
  const size_t bytes = contiguous.numel() * phi::SizeOf(contiguous.dtype());
  if (bytes == 0) return;
#ifdef PADDLE_WITH_CUDA
  if (is_gpu()) {
    return cuda::Check(cudaMemsetAsync(contiguous.data(), 0, bytes, stream_), "write zeros");
  }
#endif
  std::memset(contiguous.data(), 0, bytes);
}

}  // namespace fused_rope
