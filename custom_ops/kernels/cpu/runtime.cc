#include "custom_ops/kernels/cpu/runtime.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <stdexcept>
#include <string>
#include <vector>

namespace fused_rope::cpu {
namespace {

constexpr int kMaxDefaultThreads = 16;        // More do not draw more from memory.
constexpr int64_t kBytesPerThread = 1 << 20;  // Several times the cost of starting one.
constexpr int64_t kRangesPerThread = 16;

int ChooseThreads() {
  if (const char* text = std::getenv("FUSED_ROPE_NUM_THREADS")) {
    char* rest;
    const long threads = std::strtol(text, &rest, 10);
    if (*rest != '\0' || threads < 1 || threads > CPU_SETSIZE) {
      throw std::invalid_argument("FUSED_ROPE_NUM_THREADS must be a number from 1 to " +
                                  std::to_string(CPU_SETSIZE) + ", got '" + text + "'");
    }
    return threads;
  }
  cpu_set_t allowed;  // Asking fails only if there are more CPUs than this set holds.
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return kMaxDefaultThreads;
  return std::min(CPU_COUNT(&allowed), kMaxDefaultThreads);
}

}  // namespace

int MaxThreads() {
  static const int threads = ChooseThreads();
  return threads;
}

bool UsesAvx2() {
#ifdef __x86_64__
  static const bool avx2 =
      __builtin_cpu_supports("avx2") && std::getenv("FUSED_ROPE_DISABLE_AVX2") == nullptr;
  return avx2;
#else
  return false;
#endif
}

// Threads start per call. A pool, OpenMP's included, would not survive a DataLoader's fork.
void RunOnThreads(int64_t count, int64_t bytes_per_item, const RangeBody& body) {
  const int64_t worthwhile = std::min(count, count * bytes_per_item / kBytesPerThread);
  const int64_t threads = std::clamp<int64_t>(worthwhile, 1, MaxThreads());
  if (threads == 1) return body(0, count);
  // Taken as they come, since a new thread may be late by as long as the whole job takes.
  const int64_t ranges = std::min(count, threads * kRangesPerThread);
  std::atomic<int64_t> next = 0;
  const auto run = [&] {
    for (int64_t i = next++; i < ranges; i = next++)
      body(count * i / ranges, count * (i + 1) / ranges);
  };
  std::vector<std::future<void>> others;
  for (int64_t i = 1; i < threads; ++i) others.push_back(std::async(std::launch::async, run));
  run();
  for (auto& other : others) other.get();
}

}  // namespace fused_rope::cpu
