#include "custom_ops/kernels/cpu/runtime.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>

namespace fused_rope::cpu {
namespace {

constexpr int kMaxDefaultThreads = 16;        // More threads get no more bandwidth.
constexpr int64_t kBytesPerThread = 1 << 20;  // It takes several times as long as a thread's start.
constexpr int64_t kSmallCallBytes = 4 << 20;  // Below this, one core's caches beat a second core.
constexpr int64_t kRangesPerThread = 16;

// Shells and container files often set a variable to nothing, so that counts as not set.
std::string Environment(const char* name) {
  const char* text = std::getenv(name);
  return text ? text : "";
}

[[maybe_unused]] bool FlagIsOn(const char* name) {
  std::string text = Environment(name);
  for (char& letter : text) letter = std::tolower(letter);
  if (text == "1" || text == "true" || text == "on" || text == "yes") return true;
  if (text == "" || text == "0" || text == "false" || text == "off" || text == "no") return false;
  throw std::invalid_argument(std::string(name) + " must be 0 or 1, got '" + text + "'");
}

int ChooseThreads() {
  if (const std::string text = Environment("FUSED_ROPE_NUM_THREADS"); !text.empty()) {
    char* rest;
    const long threads = std::strtol(text.c_str(), &rest, 10);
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

// Each thread takes the next range that is left. The caller waits for the ranges and not for the
// threads: on a busy machine, one may start only long after the others have done everything.
class Job {
 public:
  Job(int64_t count, int64_t ranges, const RangeBody& body)
      : count_(count), ranges_(ranges), body_(body) {}

  void TakeRanges() {
    for (int64_t i = next_++; i < ranges_; i = next_++) {
      Try([&] { body_(count_ * i / ranges_, count_ * (i + 1) / ranges_); });
      const std::lock_guard lock(mutex_);
      if (++done_ == ranges_) all_done_.notify_one();
    }
  }

  // Await raises what this catches, once no thread uses the caller's memory any more.
  template <typename Step>
  void Try(const Step& step) {
    try {
      step();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      error_ = std::current_exception();
    }
  }

  void Await() {
    std::unique_lock lock(mutex_);
    all_done_.wait(lock, [&] { return done_ == ranges_; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const int64_t count_, ranges_;
  const RangeBody& body_;  // It lives as long as any range is left.
  std::atomic<int64_t> next_ = 0;
  std::mutex mutex_;
  std::condition_variable all_done_;
  int64_t done_ = 0;
  std::exception_ptr error_;
};

}  // namespace

int MaxThreads() {
  static const int threads = ChooseThreads();
  return threads;
}

bool UsesAvx2() {
#ifdef __x86_64__
  static const bool avx2 = !FlagIsOn("FUSED_ROPE_DISABLE_AVX2") && __builtin_cpu_supports("avx2");
  return avx2;
#else
  return false;
#endif
}

// Threads start per call. A pool, OpenMP's included, would not survive a DataLoader's fork.
void RunOnThreads(int64_t count, int64_t bytes_per_item, const RangeBody& body) {
  const int64_t bytes = count * bytes_per_item;
  const int64_t worthwhile = bytes < kSmallCallBytes ? 1 : std::min(count, bytes / kBytesPerThread);
  const int64_t threads = std::min<int64_t>(worthwhile, MaxThreads());
  if (threads == 1) return body(0, count);
  const auto job = std::make_shared<Job>(count, std::min(count, threads * kRangesPerThread), body);
  job->Try([&] {
    for (int64_t i = 1; i < threads; ++i) std::thread(&Job::TakeRanges, job).detach();
  });
  job->TakeRanges();
  job->Await();
}

}  // namespace fused_rope::cpu
