// What the planner is told of a card, and what it answers. Nothing in this folder calls CUDA, so
// the tests can plan for any card.
#pragma once

#include <ostream>

#include "custom_ops/kernels/plan/instances.h"
#include "custom_ops/kernels/work.h"

namespace fused_rope::plan {

constexpr int kWarpThreads = 32, kMaxBlockThreads = 1024, kMaxBlockZ = 64, kMaxGridYZ = 65535;
constexpr int kVectorBytes = 16, kSectorBytes = 32;

struct Card {
  uint32_t multiprocessors;
  uint32_t max_threads;     // Of a multiprocessor.
  uint32_t max_blocks;      // Likewise.
  uint32_t shared_bytes;    // Of a block at most, which is about all of a multiprocessor's.
  double bytes_per_second;  // Of its memory.
  bool has_bulk_copies;     // The copy engine of sm_90, in the code that was loaded for this card.
};

struct Dim3 {
  uint32_t x = 1, y = 1, z = 1;
};

// Which thread of a launch is asking.
struct Thread {
  Dim3 block_index, index, block;
};

struct Launch {
  Instance instance;
  Dim3 grid;
  Dim3 block;
  uint32_t shared_bytes = 0;  // Dynamic.
};

// Raises for a count that is beyond a grid's x, and beyond what Divider can divide.
uint32_t CheckedCount(int64_t count);

constexpr int BytesOf(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}
constexpr int RealBytesOf(DType dtype) { return dtype == DType::kFloat64 ? 8 : 4; }
constexpr int WidestOf(DType dtype) { return kVectorBytes / BytesOf(dtype); }

std::ostream& operator<<(std::ostream& out, const Instance& instance);
std::ostream& operator<<(std::ostream& out, const Launch& launch);
std::ostream& operator<<(std::ostream& out, const Work& work);

}  // namespace fused_rope::plan
