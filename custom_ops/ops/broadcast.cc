#include "custom_ops/ops/broadcast.h"

#include <algorithm>
#include <array>

namespace fused_rope {
namespace {

// The three dimensions before the last. An operand of three has kNoDim for the first.
std::array<int, 3> LeadingDims(const Shape& x) {
  return {x.rank() - 4, x.rank() - 3, x.rank() - 2};
}

// The one in which q and k differ. Else, of those that share a row of the tables, the innermost in
// memory: a thread rotates several heads with the entries that it has read.
std::optional<int> ChooseHeadsDim(const Tensor& q, const Shape& k, const Broadcast& table) {
  const Shape shape{q.dims()};
  const auto cost = [&](int dim) {
    const bool is_usable = ExtentOf(shape, dim) > 1 && shape[dim] <= kMaxHeadExtent;
    return is_usable ? std::abs(StrideOf(q, dim)) : INT64_MAX;
  };
  std::optional<int> best;
  for (const int dim : LeadingDims(shape)) {
    if (ExtentOf(shape, dim) != ExtentOf(k, dim)) return dim;
    if (table.ExtentAlong(dim) == 1 && (!best || cost(dim) < cost(*best))) best = dim;
  }
  return best;
}

// For tables that change along all three dimensions, so that all tensors have one shape there.
Launches WithoutHeads(const Shape& q, std::initializer_list<const Tensors*> tensors) {
  std::array<int, 3> dims = LeadingDims(q);
  const auto last_two_merge = [&](const Tensors* some) {
    return std::all_of(some->begin(), some->end(), [&](const Tensor& x) {
      return StrideOf(x, dims[1]) == StrideOf(x, dims[2]) * q[dims[2]];
    });
  };
  do {
    if (std::all_of(tensors.begin(), tensors.end(), last_two_merge)) {
      return {{dims[0], dims[2], kNoDim}, q[dims[1]] * q[dims[2]]};
    }
  } while (std::next_permutation(dims.begin(), dims.end()));

  // No two merge, so there is a launch for each index of the shortest.
  const auto shorter = [&](int a, int b) { return q[a] < q[b]; };
  std::iter_swap(dims.begin() + 1, std::min_element(dims.begin(), dims.end(), shorter));
  return {{dims[0], dims[2], kNoDim, kNoDim, dims[1]}, q[dims[2]], q[dims[1]]};
}

}  // namespace

Broadcast::Broadcast(const Shape& table, int operand_rank, std::optional<int> unsqueeze_dim)
    : table_(table), operand_rank_(operand_rank) {
  const int rank = table.rank(), unsqueezed_rank = rank + unsqueeze_dim.has_value();
  const int given = unsqueeze_dim.value_or(0), place = given < 0 ? given + unsqueezed_rank : given;
  lines_up_ = place >= 0 && place < rank && unsqueezed_rank <= operand_rank;
  if (lines_up_ && unsqueeze_dim) unsqueezed_ = place + operand_rank - unsqueezed_rank;
}

int Broadcast::OwnDim(int dim) const {
  if (dim == kNoDim || dim == unsqueezed_) return kNoDim;
  return std::max(dim - operand_rank_ + table_.rank() + (dim < unsqueezed_), kNoDim);
}

bool Broadcast::Fits(const Shape& x) const {
  bool fits = lines_up_;
  for (int dim = 0; fits && dim < x.rank() - 1; ++dim)
    fits = MayBroadcast(ExtentAlong(dim), x[dim]);
  return fits;
}

Walk Broadcast::OfTable(const Walk& x) const {
  return {OwnDim(x.batch), OwnDim(x.seq), kNoDim, kNoDim, OwnDim(x.sliced), x.index};
}

Alignment::Labels Broadcast::OperandLabels() const {
  Alignment::Labels labels;
  for (int dim = 0; dim < operand_rank_ - 1; ++dim) labels[dim] = dim;
  return labels;
}

Alignment::Labels Broadcast::TableLabels() const {
  Alignment::Labels labels;
  for (int dim = 0; dim < operand_rank_ - 1; ++dim) {
    if (ExtentAlong(dim) != 1) labels[OwnDim(dim)] = dim;
  }
  return labels;
}

Launches Launches::WithHeadsAlong(int heads, const Shape& q, const Broadcast& table) {
  const auto [outer, middle, inner] = LeadingDims(q);
  Walk walk{heads == outer ? middle : outer, heads == inner ? middle : inner, heads};
  // The kernel keeps tables in its cache for batches that share them.
  if (table.ExtentAlong(walk.seq) == 1) std::swap(walk.batch, walk.seq);
  return {walk, ExtentOf(q, walk.seq)};
}

Launches Launches::Choose(const Tensor& q, const Shape& k, const Broadcast& table,
                          std::initializer_list<const Tensors*> tensors) {
  const std::optional<int> heads = ChooseHeadsDim(q, k, table);
  return heads ? WithHeadsAlong(*heads, {q.dims()}, table) : WithoutHeads({q.dims()}, tensors);
}

}  // namespace fused_rope
