// How the rotation's kernel walks operands whose tables broadcast against them in any way.
//
// The kernel has a batch and a sequence, along which tables may change, and heads, along which they
// must not. Which of an operand's leading dimensions plays which part is chosen for each call.
#pragma once

#include <array>

#include "custom_ops/core/tensors.h"

namespace fused_rope {

constexpr int kLeadingDims = 3;

// A tensor, with its dimensions before the last lined up with those of a 4-D operand.
struct Aligned {
  char* data;
  int64_t element_bytes;
  std::array<int64_t, kLeadingDims> extents;
  std::array<int64_t, kLeadingDims> strides;  // Zero where the extent is 1.
  int64_t element_stride;

  // `own_dims` says which of the tensor's dimensions each one is, or -1 for none.
  static Aligned Of(const Tensor& tensor, const std::array<int, kLeadingDims>& own_dims);
};

class Walk {
 public:
  // `tensors` are all that the kernel will touch. Operands differ in one dimension at most, and
  // `q` and `k` may be the same.
  Walk(const Aligned& q, const Aligned& k, const Aligned& table,
       const std::vector<Aligned>& tensors);
  // With the heads along a given dimension, in which the table has one element.
  Walk(const Aligned& q, const Aligned& table, int heads_dim) { TakeHeadsDim(q, table, heads_dim); }

  // More than one only for tables that change along three dimensions, no two of which merge.
  int64_t launches() const { return launches_; }
  int64_t batch() const { return batch_; }
  int64_t seq() const { return seq_; }
  int64_t HeadsOf(const Aligned& x) const { return heads_dim_ < 0 ? 1 : x.extents[heads_dim_]; }

  Strides StridesOf(const Aligned& x) const;
  void* DataOf(const Aligned& x, int64_t launch) const;

 private:
  void TakeHeadsDim(const Aligned& q, const Aligned& table, int dim);
  void TakeThreeTokenDims(const Aligned& q, const std::vector<Aligned>& tensors);

  int launch_dim_ = -1, batch_dim_ = -1, seq_dim_ = -1, heads_dim_ = -1;
  int64_t launches_ = 1, batch_ = 1, seq_ = 1;
};

}  // namespace fused_rope
