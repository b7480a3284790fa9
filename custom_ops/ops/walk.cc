#include "custom_ops/ops/walk.h"

#include <algorithm>

#include "custom_ops/kernels/rotate.h"

namespace fused_rope {
namespace {

// The one in which q and k differ. Else, of those that share a row of the tables, the innermost in
// memory: a thread rotates several heads with the entries that it has read. -1 if there is none.
int ChooseHeadsDim(const Aligned& q, const Aligned& k, const Aligned& table) {
  const auto cost = [&](int dim) {
    const bool is_usable = q.extents[dim] > 1 && q.extents[dim] <= kMaxHeadExtent;
    return is_usable ? std::abs(q.strides[dim]) : INT64_MAX;
  };
  int best = -1;
  for (int dim = 0; dim < kLeadingDims; ++dim) {
    if (q.extents[dim] != k.extents[dim]) return dim;
    if (table.extents[dim] == 1 && (best < 0 || cost(dim) < cost(best))) best = dim;
  }
  return best;
}

}  // namespace

Aligned Aligned::Of(const Tensor& tensor, const std::array<int, kLeadingDims>& own_dims) {
  Aligned aligned{static_cast<char*>(DataOf(tensor)),
                  static_cast<int64_t>(phi::SizeOf(tensor.dtype())),
                  {},
                  {},
                  StrideOf(tensor, tensor.dims().size() - 1)};
  for (int dim = 0; dim < kLeadingDims; ++dim) {
    aligned.extents[dim] = own_dims[dim] < 0 ? 1 : tensor.dims()[own_dims[dim]];
    aligned.strides[dim] = own_dims[dim] < 0 ? 0 : StrideOf(tensor, own_dims[dim]);
  }
  return aligned;
}

Walk::Walk(const Aligned& q, const Aligned& k, const Aligned& table,
           const std::vector<Aligned>& tensors) {
  const int heads_dim = ChooseHeadsDim(q, k, table);
  heads_dim < 0 ? TakeThreeTokenDims(q, tensors) : TakeHeadsDim(q, table, heads_dim);
}

void Walk::TakeHeadsDim(const Aligned& q, const Aligned& table, int dim) {
  heads_dim_ = dim;
  batch_dim_ = heads_dim_ == 0 ? 1 : 0;
  seq_dim_ = heads_dim_ == 2 ? 1 : 2;
  // The kernel keeps tables in its cache for batches that share them.
  if (table.extents[seq_dim_] == 1) std::swap(batch_dim_, seq_dim_);
  batch_ = q.extents[batch_dim_];
  seq_ = q.extents[seq_dim_];
}

void Walk::TakeThreeTokenDims(const Aligned& q, const std::vector<Aligned>& tensors) {
  std::array<int, kLeadingDims> dims{0, 1, 2};
  const auto take = [&](int64_t merged) {
    batch_dim_ = dims[0];
    seq_dim_ = dims[2];
    batch_ = q.extents[batch_dim_];
    seq_ = q.extents[seq_dim_] * merged;
  };
  const auto last_two_merge = [&](const Aligned& x) {
    return x.strides[dims[1]] == x.strides[dims[2]] * x.extents[dims[2]];
  };
  do {
    if (std::all_of(tensors.begin(), tensors.end(), last_two_merge))
      return take(q.extents[dims[1]]);
  } while (std::next_permutation(dims.begin(), dims.end()));

  const auto shorter = [&](int a, int b) { return q.extents[a] < q.extents[b]; };
  std::iter_swap(dims.begin() + 1, std::min_element(dims.begin(), dims.end(), shorter));
  launch_dim_ = dims[1];
  launches_ = q.extents[launch_dim_];
  take(1);
}

Strides Walk::StridesOf(const Aligned& x) const {
  return {x.strides[batch_dim_], x.strides[seq_dim_], heads_dim_ < 0 ? 0 : x.strides[heads_dim_],
          x.element_stride};
}

void* Walk::DataOf(const Aligned& x, int64_t launch) const {
  return launch == 0 ? x.data : x.data + launch * x.strides[launch_dim_] * x.element_bytes;
}

}  // namespace fused_rope
