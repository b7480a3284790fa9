// Random work of every kind that the ops can ask for. Its tensors have addresses, and no memory.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "custom_ops/kernels/plan/launch.h"
#include "custom_ops/kernels/softmax.h"

namespace fused_rope::plan {

class Generator {
 public:
  // Work has about `most_elements` at most, which lie from `base` on.
  Generator(uint64_t seed, int64_t most_elements, uintptr_t base = 1 << 20)
      : random_(seed), most_elements_(most_elements), next_(base) {}

  uintptr_t end() const { return next_; }

  Work Rotation() {
    Work work = Shape(Between(1, 3), true, 8192);
    ChooseAngles(work, OneIn(2));
    work.transposed = OneIn(2);
    work.in_place = !work.from_adjacent && OneIn(5);
    for (Part& part : work.parts) {
      part.x = NewView(work, part);
      part.y = work.in_place ? part.x : NewView(work, part);
    }
    return work;
  }

  Work SumOfHeads() {
    Work work = Shape(1, false, 512);
    work.rotary_start = 0;
    work.head_dim = work.parts[0].width = work.rotary_dim;
    ChooseAngles(work, true);
    work.transposed = true;
    work.parts[0].x = NewView(work, work.parts[0]);
    work.parts[0].y = NewView(work, Part::Of({}, {}, 1, work.head_dim));
    return work;
  }

  Work TableGradients() {
    Work work = Shape(Between(1, 2), true, 1024);
    ChooseAngles(work, true, /*may_have_ids=*/false);
    for (Part& part : work.parts) {
      for (View* view : {&part.x, &part.y, &part.x_gradient}) *view = NewView(work, part);
    }
    const Table& table = work.angles.cos;
    for (View* view : {&work.cos_gradient, &work.sin_gradient}) {
      *view = {NewTable(work, table.batch_stride != 0).first,
               {table.batch_stride, table.row_stride, 0, 1}};
    }
    return work;
  }

  Work Norm(bool backward) {
    Work work = Shape(Between(1, 3), false, kMaxNormWidth);
    ChooseAngles(work, OneIn(2));
    work.eps = 1e-6f;
    work.weight_offset = OneIn(2);
    const bool spans = OneIn(3), is_paged = !backward && OneIn(6);
    const uint32_t slots = work.batch * work.seq;
    if (is_paged) work.paging = {New(8 * slots), true, work.seq, 1, uint32_t(work.seq), slots};
    for (int i = 0; i < kMaxParts && work.parts[i].heads > 0; ++i) {
      Part& part = work.parts[i];
      part.rotates = i < 2 || (backward && work.from_adjacent);
      part.scale = OneIn(2) ? 1 : 0.5f;
      part.y_is_float8 = !backward && OneIn(8);
      part.y_is_paged = is_paged && i > 0;
      if (!part.rotates && !backward && OneIn(2)) part.width = Between(1, 4) * part.width / 2;
      if (part.heads % 2 == 0 && OneIn(5)) part.heads_per_group = part.heads / 2;
      if (i < kWeightedParts && !OneIn(5)) AddNorm(work, spans, part);
      part.x = NewView(work, part);
      part.y = NewView(work, part);
      if (backward) part.x_gradient = NewView(work, part);
    }
    return work;
  }

  SoftmaxParams Softmax() {
    SoftmaxParams params{};
    params.dtype = static_cast<DType>(Between(0, 2));
    params.keys = OneIn(2) ? Spread(1, 100'000) : 8 * Spread(1, 12'500);
    params.extents = {uint32_t(Spread(1, 64)), uint32_t(Spread(1, 64)), uint32_t(Spread(1, 4096))};
    const auto or_one = [&](uint32_t extent) { return OneIn(2) ? extent : 1; };
    const RowIndex& all = params.extents;
    params.mask = {static_cast<MaskKind>(Between(0, 3)),
                   New(16),
                   {or_one(all.batch), or_one(all.head), or_one(all.query)},
                   params.keys};
    params.scores = New(16);
    params.causal = OneIn(3);
    return params;
  }

 private:
  int64_t Between(int64_t least, int64_t most) { return least + random_() % (most - least + 1); }
  bool OneIn(int n) { return Between(1, n) == 1; }

  // Each doubling is as likely as any other.
  int64_t Spread(int64_t least, int64_t most) {
    const double share = Between(0, 1 << 20) / double{1 << 20};
    return std::min<int64_t>(least * std::pow((most + 1.0) / least, share), most);
  }

  void* New(int64_t bytes) {
    next_ = CeilDiv<uintptr_t>(next_, 256) * 256 + bytes;
    return reinterpret_cast<void*>(next_ - bytes);
  }

  Work Shape(int parts, bool may_be_float64, int widest_head) {
    Work work{};
    work.dtype = static_cast<DType>(Between(0, may_be_float64 ? 3 : 2));
    const int grain = OneIn(2) ? 16 : 2 << Between(0, 2);
    work.head_dim = grain * (OneIn(10) ? Between(1, widest_head / grain)
                                       : Spread(1, (OneIn(3) ? widest_head : 256) / grain));
    work.rotary_dim = work.head_dim;
    if (OneIn(2)) {
      const int step = OneIn(2) ? grain : 2;
      work.rotary_dim = step * Between(1, work.head_dim / step);
      if (OneIn(3))
        work.rotary_start = Between(0, work.head_dim - work.rotary_dim) / (step / 2) * (step / 2);
    }
    work.pairing = OneIn(2) ? Pairing::kHalf : Pairing::kAdjacent;
    int64_t room = std::max<int64_t>(most_elements_ / work.head_dim / parts, 1);
    for (int i = 0; i < parts; ++i) {
      work.parts[i] = Part::Of({}, {}, Spread(1, std::min<int64_t>(room, 160)), work.head_dim);
    }
    const int64_t tokens =
        Spread(1, std::clamp<int64_t>(room * parts / work.Heads(), 1, kMaxTokens));
    work.batch = OneIn(2) ? Spread(1, tokens) : Between(1, std::min<int64_t>(tokens, 4));
    work.seq = tokens / work.batch;
    order_ = Between(0, 2);
    return work;
  }

  std::pair<void*, Strides> NewTable(const Work& work, bool for_each_batch) {
    const int64_t columns = work.rotary_dim >> work.angles.per_pair;
    const int bytes = (work.angles.tables_are_wide ? RealBytesOf : BytesOf)(work.dtype);
    const int64_t batches = for_each_batch ? work.batch : 1;
    return {New(batches * work.seq * columns * bytes),
            {batches > 1 ? work.seq * columns : 0, work.seq > 1 ? columns : 0, 0, 1}};
  }

  void ChooseAngles(Work& work, bool has_tables, bool may_have_ids = true) {
    Angles& angles = work.angles;
    angles.positions.axes = 1;
    angles.amplitude = 1;
    angles.negates_sin = OneIn(4);
    if (may_have_ids && OneIn(3)) {
      angles.positions = {New(8 * work.batch * work.seq), true, false, 1, 0, work.seq, 1, 0};
    }
    if (!has_tables) {
      angles.source = AngleSource::kBase;
      return angles.SetBase(10000, work.rotary_dim);
    }
    angles.source = AngleSource::kCosSin;
    angles.table_rows = work.seq;
    angles.tables_are_wide = BytesOf(work.dtype) == 2 && OneIn(2);
    angles.per_pair = OneIn(4);
    work.from_adjacent = work.pairing == Pairing::kHalf && OneIn(4);
    const bool for_each_batch = OneIn(2);
    for (Table* table : {&angles.cos, &angles.sin}) {
      const auto [data, strides] = NewTable(work, for_each_batch);
      *table = {data, strides.batch, strides.seq, 1};
    }
  }

  void AddNorm(const Work& work, bool spans, Part& part) {
    const bool can_span = part.heads > 1 && part.width <= kMaxSpanningHeadDim &&
                          part.heads * part.width <= kMaxNormWidth;
    part.norm = spans && can_span ? Norm::kAcrossHeads : Norm::kEachHead;
    if (OneIn(6)) return;
    part.weight_is_wide = BytesOf(work.dtype) == 2 && OneIn(2);
    part.weight = New(4 * part.NormSize());
    part.weight_gradient = New(4 * part.NormSize());
  }

  // In the work's usual layout or at times another, and at times with gaps.
  View NewView(const Work& work, const Part& part) {
    if (part.heads == 0) return {};
    enum Dim { kBatch, kSeq, kGroup, kHead };
    constexpr Dim kInnermostFirst[][4] = {{kHead, kGroup, kSeq, kBatch},
                                          {kHead, kGroup, kBatch, kSeq},
                                          {kSeq, kHead, kGroup, kBatch}};
    const int64_t extents[] = {work.batch, work.seq, part.heads / part.heads_per_group,
                               part.heads_per_group};
    const int64_t element = OneIn(60) ? 2 : 1;
    int64_t strides[4], size = part.width * element;
    for (const Dim dim : kInnermostFirst[OneIn(8) ? Between(0, 2) : order_]) {
      if (OneIn(30)) size += 1 << Between(0, 4);
      strides[dim] = extents[dim] > 1 ? size : 0;
      size *= extents[dim];
    }
    return {New(size * BytesOf(work.dtype)),
            {strides[kBatch], strides[kSeq], strides[kHead], element, strides[kGroup]}};
  }

  std::mt19937_64 random_;
  int64_t most_elements_;
  uintptr_t next_;
  int order_ = 0;
};

}  // namespace fused_rope::plan
