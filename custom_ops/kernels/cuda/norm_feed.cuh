// How a thread of the norm's backward gets the gradient and x of one step after another.
//
// Where the instance is staged, the next step's are copied to shared memory while this one's are
// worked on. A thread reads back only its own, so no barrier is needed. Other instances load
// straight to registers, and can only ask L2 ahead.
#pragma once

#include "custom_ops/kernels/cuda/norm_thread.cuh"

namespace fused_rope::cuda {

// Starts to copy a vector to shared memory. Before sm_80 it has arrived on return.
__device__ inline void StartCopy(void* to, const void* from, bool through_l1) {
#if __CUDA_ARCH__ >= 800
  const uint32_t shared = __cvta_generic_to_shared(to);
  if (through_l1) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared), "l"(from)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared), "l"(from)
                 : "memory");
  }
#else
  *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
#endif
}

// Call it straight after the copies, or AwaitCopies will also wait for the loads in between.
__device__ inline void EndCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

__device__ inline void AwaitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group 0;" ::: "memory");
#endif
}

template <typename Thread>
class NormFeed {
 public:
  using T = typename Thread::T;
  using Data = typename Thread::Data;
  static constexpr bool kIsStaged = IsStaged(Thread::kInstance);

  __device__ explicit NormFeed(const Thread& thread)
      : thread_(thread),
        part_(thread.part),
        x_(thread.RowIn(part_.x, thread.token)),
        y_(thread.RowIn(part_.y, thread.token)),
        stage_(SharedMemory<T>(thread.tiling.cell_bytes) + threadIdx.x / kWarpThreads * 2 * kRow +
               threadIdx.x % kWarpThreads * Thread::kWidth) {}

  __device__ void Prefetch(const StepBytes& ahead) const {
    if constexpr (kIsStaged) return;
    thread_.Prefetch(Moved(y_, ahead.y), part_.y.strides);
    if (thread_.normalises) thread_.Prefetch(Moved(x_, ahead.x), part_.x.strides);
  }

  // Starts the copies that the next Take waits for.
  __device__ void Stage() const {
    if constexpr (!kIsStaged) return;
    const auto copy_both = [&](bool through_l1) {
      Copy(stage_, y_, part_.y.strides, thread_.in_y, through_l1);
      if (thread_.normalises) Copy(stage_ + kRow, x_, part_.x.strides, thread_.in_x, through_l1);
    };
    thread_.tiling.stages_through_l1 ? copy_both(true) : copy_both(false);
    EndCopies();
  }

  __device__ void Take(Data (&gradient)[Thread::kHeads], Data (&x)[Thread::kHeads]) const {
    if constexpr (kIsStaged) {
      AwaitCopies();
#pragma unroll
      for (int h = 0; h < Thread::kHeads; ++h) {
        const T* const head = stage_ + 2 * h * kVector;
        gradient[h] = Data::Read(head, {0, kVector}, 1);
        if (thread_.normalises) x[h] = Data::Read(head + kRow, {0, kVector}, 1);
      }
    } else {
      thread_.Read(gradient, y_, part_.y.strides, thread_.in_y);
      if (thread_.normalises) thread_.Read(x, x_, part_.x.strides, thread_.in_x);
    }
  }

  __device__ void Move(const StepBytes& by) {
    x_ = Moved(x_, by.x);
    y_ = Moved(y_, by.y);
  }

 private:
  // In elements. A warp's stage is [gradient and x, heads, two vectors, lanes].
  static constexpr int kVector = kWarpThreads * Thread::kWidth, kRow = Thread::kHeads * 2 * kVector;

  __device__ void Copy(T* to, const T* row, const Strides& strides, Starts starts,
                       bool through_l1) const {
    thread_.ForEachHead(row, thread_.HeadStep(strides), [&](int h, const T* head) {
      StartCopy(to + 2 * h * kVector, head + starts.first, through_l1);
      StartCopy(to + (2 * h + 1) * kVector, head + starts.second, through_l1);
    });
  }

  const Thread& thread_;
  const Part& part_;
  const T *x_, *y_;
  T* const stage_;
};

}  // namespace fused_rope::cuda
