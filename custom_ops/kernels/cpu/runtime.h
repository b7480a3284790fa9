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
template <typename Body, typename... Arguments>
__attribute__((flatten)) void RunBaseline(const Body& body, Arguments... arguments) {
  body(arguments...);
}

#ifdef __x86_64__
template <typename Body, typename... Arguments>
__attribute__((flatten, target("avx2"))) void RunAvx2(const Body& body, Arguments... arguments) {
  body(arguments...);
}
#endif

// The function that runs a Body with the best instruction set that this CPU has.
template <typename Body, typename... Arguments>
auto Vectorised() {
#ifdef __x86_64__
  if (UsesAvx2()) return &RunAvx2<Body, Arguments...>;
#endif
  return &RunBaseline<Body, Arguments...>;
}

template <typename Body>
void ParallelFor(int64_t count, int64_t bytes_per_item, const Body& body) {
  const auto run = Vectorised<Body, int64_t, int64_t>();
  RunOnThreads(count, bytes_per_item, [&](int64_t begin, int64_t end) { run(body, begin, end); });
}

}  // namespace fused_rope::cpu
