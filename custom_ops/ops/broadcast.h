// Tables that broadcast against an operand, and how the kernels can walk the two.
//
// Tables may change along the kernels' batch and sequence, and not along their heads. So which of
// the operand's dimensions plays which part is chosen for each call.
#pragma once

#include <optional>

#include "custom_ops/core/op.h"
#include "custom_ops/ops/walk.h"

namespace fused_rope {

// Lines a table's dimensions up with an operand's, from the last. Each `dim` is the operand's.
class Broadcast {
 public:
  // With `unsqueeze_dim`, the table first gets a dimension of one element there.
  Broadcast(const Shape& table, int operand_rank, std::optional<int> unsqueeze_dim = {});

  // Whether it broadcasts to x in all but the last dimension. The other methods rely on that.
  bool Fits(const Shape& x) const;

  int unsqueezed() const { return unsqueezed_; }  // Or kNoDim.
  int64_t ExtentAlong(int dim) const { return ExtentOf(table_, OwnDim(dim)); }
  Walk OfTable(const Walk& of_operand) const;

  // Each dimension before the last is labelled with its index in the operand.
  Alignment::Labels OperandLabels() const;
  Alignment::Labels TableLabels() const;

 private:
  int OwnDim(int dim) const;

  const Shape table_;
  const int operand_rank_;
  int unsqueezed_ = kNoDim;
  bool lines_up_;
};

// Those that cover operands of three or four dimensions, for each `walk.index` below `count`.
struct Launches {
  Walk walk;
  int64_t seq;  // The sequence may be two dimensions that merge, and then `walk` has the inner.
  int64_t count = 1;  // More only for tables that change along three dimensions that do not merge.

  // One launch. The table must not change along `heads`.
  static Launches WithHeadsAlong(int heads, const Shape& q, const Broadcast& table);

  // q and k differ in one dimension at most. `tensors` are all that the kernel will touch.
  static Launches Choose(const Tensor& q, const Shape& k, const Broadcast& table,
                         std::initializer_list<const Tensors*> tensors);
};

}  // namespace fused_rope
