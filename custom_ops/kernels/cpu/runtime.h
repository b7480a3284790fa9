// Threads and instruction sets, both chosen at run time.
#pragma once

#include <cstdint>
#include <functional>

namespace fused_rope::cpu {

// FUSED_ROPE_NUM_THREADS, or else the CPUs that this process may run on.
int MaxThreads();

// False if the CPU lacks AVX2 or FUSED_ROPE_DISABLE_AVX2 is 1.
bool UsesAvx2();

using RangeBody = std::function<void(int64_t begin, int64_t end)>;

// Covers [0, count) with ranges, on as many threads as the bytes are worth.
void RunOnThreads(int64_t count, int64_t bytes_per_item, const RangeBody& body);

// `flatten` inlines the whole body here, which compiles a copy of it for this instruction set.
template <typename Body>
__attribute__((flatten, noinline)) void RunBaseline(const Body& body) {
  body();
}

#ifdef __x86_64__
template <typename Body>
__attribute__((flatten, target("avx2"))) void RunAvx2(const Body& body) {
  body();
}
#endif

// Runs the copy of `body` for the best instruction set that this CPU has.
template <typename Body>
void RunVectorised(const Body& body) {
#ifdef __x86_64__
  if (UsesAvx2()) return RunAvx2(body);
#endif
  RunBaseline(body);
}

template <typename Body>
void ParallelFor(int64_t count, int64_t bytes_per_item, const Body& body) {
  RunOnThreads(count, bytes_per_item, [&](int64_t begin, int64_t end) {
    RunVectorised([&body, begin, end] { body(begin, end); });
  });
}

}  // namespace fused_rope::cpu
