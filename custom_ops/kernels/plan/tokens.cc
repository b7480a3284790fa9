#include "custom_ops/kernels/plan/tokens.h"

#include "custom_ops/kernels/plan/launch.h"

namespace fused_rope::plan {

TokenOrder TokenOrder::InStretches(const Work& work, int64_t stretch) {
  const int64_t count = CeilDiv(work.seq, stretch) * stretch * work.batch;
  return {Divider(stretch), Divider(work.batch), static_cast<uint32_t>(work.seq),
          CheckedCount(count)};
}

TokenOrder TokenOrder::Of(const Work& work, int64_t turn_bytes) {
  if (work.SeqIsOutermost()) return InStretches(work, 1);
  return InStretches(work, BatchesShareTables(work) ? StretchOf(work, turn_bytes) : work.seq);
}

int64_t TokenBytes(const Work& work) {
  int64_t elements = 0;
  for (const Part& x : work.parts) elements += int64_t{x.heads} * x.width;
  return elements * BytesOf(work.dtype);
}

bool BatchesShareTables(const Work& work) {
  const Angles& angles = work.angles;
  const Table& table = angles.source == AngleSource::kCosSin ? angles.cos : angles.radians;
  return angles.ReadsTables() && table.batch_stride == 0 && work.batch > 1 &&
         !work.SeqIsOutermost();
}

bool AreEvenlySpaced(const Work& work) {
  const auto is_even = [&](const Strides& x) {
    return work.SeqIsOutermost() ? x.seq == work.batch * x.batch : x.batch == work.seq * x.seq;
  };
  return std::all_of(work.parts, work.parts + kMaxParts, [&](const Part& x) {
    return x.heads == 0 || (is_even(x.x.strides) && is_even(x.x_gradient.strides) &&
                            (x.y_is_paged || is_even(x.y.strides)));
  });
}

int64_t StretchOf(const Work& work, int64_t turn_bytes) {
  const int64_t turns =
      std::min<int64_t>(CeilDiv(work.seq, CeilDiv(turn_bytes, TokenBytes(work))), kMaxGridYZ);
  const int64_t stretch = CeilDiv(work.seq, turns);
  const bool overhang_fits = turns * stretch * work.batch <= kMaxTokens;
  return overhang_fits ? stretch : work.seq;
}

Work WithBatchesAsHeads(Work work, int few_heads, int most_batches) {
  const auto is_few = [&](const Part& x) {
    return x.heads <= std::min(few_heads, x.heads_per_group) && x.norm != Norm::kAcrossHeads &&
           !x.y_is_paged;
  };
  if (work.angles.VaryByBatch() || !std::all_of(work.parts, work.parts + kMaxParts, is_few)) {
    return work;
  }
  int batches = std::min<int64_t>(most_batches, work.batch);
  while (work.batch % batches != 0) --batches;
  if (batches == 1) return work;
  for (Part& part : work.parts) {
    // Each batch is a group of heads, unless it has only one.
    for (Strides* x : {&part.x.strides, &part.y.strides, &part.x_gradient.strides}) {
      (part.heads == 1 ? x->head : x->group) = x->batch;
      x->batch *= batches;
    }
    if (part.heads == 1) part.heads_per_group = batches;
    part.heads *= batches;
  }
  work.batch /= batches;
  return work;
}

}  // namespace fused_rope::plan
