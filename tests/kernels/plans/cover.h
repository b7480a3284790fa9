// Walks every thread of a plan as its kernel does, and ticks off the elements that it would write.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "custom_ops/kernels/plan/norm.h"
#include "custom_ops/kernels/plan/rotate.h"

namespace fused_rope::plan {

inline void Expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

// How often each element of the outputs is still to be written. It goes by their addresses in the
// work as it was given, so it knows nothing of how the planner sees that.
class Outputs {
 public:
  Outputs(const Work& work, View Part::* output, uintptr_t end)
      : output_(output), bytes_(BytesOf(work.dtype)), due_(end / bytes_) {
    const int first = work.in_place ? work.rotary_start : 0;
    for (const Part& part : work.parts) {
      const int last = work.in_place ? first + work.rotary_dim : part.width;
      for (int64_t t = 0; t < work.batch * work.seq; ++t) {
        const Token token{uint32_t(t / work.seq), uint32_t(t % work.seq)};
        for (int head = 0; head < part.heads; ++head) {
          for (int i = first; i < last; ++i) ++At(part, token, head, i), ++left_;
        }
      }
    }
  }

  void Write(const Part& part, Token token, uint32_t head, uint32_t first, uint32_t count) {
    Expect(head < uint32_t(part.heads) && first + count <= uint32_t(part.width),
           "outside its part");
    for (uint32_t i = first; i < first + count; ++i, --left_) {
      Expect(At(part, token, head, i)-- == 1,
             "an element is written twice, or is none of the work's");
    }
  }

  void WriteSlot(const Part& part, Token token, uint32_t head, Starts at, int width) {
    Write(part, token, head, at.first, width);
    if (at.second != at.first) Write(part, token, head, at.second, width);
  }

  void ExpectAllWritten() const { Expect(left_ == 0, "an element is never written"); }

 private:
  uint8_t& At(const Part& part, Token token, uint32_t head, uint32_t i) {
    const View& view = part.*output_;
    const Strides& x = view.strides;
    return due_.at(reinterpret_cast<uintptr_t>(view.data) / bytes_ + x.OfToken(token) +
                   x.OfHead(head, part.heads_per_group) + i * x.element);
  }

  View Part::* output_;
  int bytes_;
  std::vector<uint8_t> due_;
  int64_t left_ = 0;
};

template <int kWidth = 8>
Starts ElementsOf(const Instance& x, const SlotMap& slots, uint32_t slot, bool are_adjacent) {
  if constexpr (kWidth > 1) {
    if (x.width < kWidth) return ElementsOf<kWidth / 2>(x, slots, slot, are_adjacent);
  }
  using Half = SlotLayout<kWidth, Pairing::kHalf>;
  if (are_adjacent) return slots.AdjacentElements<Half>(slot);
  return x.pairing == Pairing::kHalf ? slots.Elements<Half>(slot)
                                     : slots.Elements<SlotLayout<kWidth, Pairing::kAdjacent>>(slot);
}

template <typename Body>
void ForEachIndex(Dim3 extents, const Body& body) {
  for (uint32_t z = 0; z < extents.z; ++z)
    for (uint32_t y = 0; y < extents.y; ++y)
      for (uint32_t x = 0; x < extents.x; ++x) body(Dim3{x, y, z});
}

inline void CoverSlots(const RotatePlan& plan, Outputs& outputs) {
  const Launch& launch = plan.launch;
  const bool are_adjacent = plan.work.from_adjacent && plan.work.transposed;
  ForEachIndex(launch.grid, [&](Dim3 block) {
    ForEachIndex(launch.block, [&](Dim3 thread) {
      const auto own = plan.tiling.ShareOf({block, thread, launch.block});
      const Starts at = ElementsOf(launch.instance, plan.tiling.slots, own.slot, are_adjacent);
      for (int h = 0; h < own.heads; ++h) {
        const uint32_t head = own.first_head + h * plan.tiling.rows[own.part].count;
        outputs.WriteSlot(plan.work.parts[own.part], own.token, head, at, launch.instance.width);
      }
    });
  });
}

inline void CoverTiles(const RotatePlan& plan, Outputs& outputs) {
  const StagedTiling& tiling = plan.staged;
  const Work& work = plan.work;
  for (uint32_t block = 0; block < plan.launch.grid.x; ++block) {
    const StagedTile tile = tiling.TileOf(block);
    for (int i = 0; i < kMaxParts; ++i) {
      const uint32_t end = std::min(tile.first_head + tiling.tile_heads, tiling.first_head[i + 1]);
      for (uint32_t h = std::max(tile.first_head, tiling.first_head[i]); h < end; ++h) {
        // The kernel locates a tile's first token only, and takes the rest to follow it evenly.
        Token token = tiling.tokens.At(tile.first_token);
        for (uint32_t t = 0; t < tile.tokens;
             ++t, ++(work.SeqIsOutermost() ? token.batch : token.seq)) {
          outputs.Write(work.parts[i], token, h - tiling.first_head[i], 0, work.head_dim);
        }
      }
    }
  }
}

inline void CoverNorm(const NormPlan& plan, Outputs& outputs) {
  const NormTiling& tiling = plan.tiling;
  const Instance& instance = plan.launch.instance;
  const bool is_backward = instance.kernel == Kernel::kNormBackward;
  const uint32_t block_steps = is_backward ? tiling.steps : 1;
  for (uint32_t block = 0; block < plan.launch.grid.x; ++block) {
    for (uint32_t thread = 0; thread < plan.launch.block.x; ++thread) {
      const NormPlace at = tiling.PlaceOf(instance.kernel, block, thread);
      const Part& part = plan.work.parts[at.part];
      const bool are_adjacent = is_backward && plan.work.from_adjacent;
      const Starts starts =
          ElementsOf(instance, tiling.sections[at.section].slots, at.slot, are_adjacent);
      Expect(at.heads <= uint32_t(instance.heads), "a row has more heads than the instance");
      Token first, token;
      if (!at.has_token || !tiling.tokens.Locate(at.step * tiling.step_tokens + at.token, first))
        continue;
      for (uint32_t step = 0; step < block_steps; ++step) {
        if (!tiling.tokens.Locate((at.step + step) * tiling.step_tokens + at.token, token)) {
          Expect(step + 1 == block_steps, "a step before the last overhangs the end");
          break;
        }
        const int64_t moved = part.x.strides.OfToken(token) - part.x.strides.OfToken(first);
        Expect(moved * BytesOf(instance.dtype) == step * tiling.one_step[at.part].x,
               "a thread's tokens are unevenly spaced");
        for (uint32_t h = 0; h < at.heads; ++h) {
          const uint32_t in_group = at.first_head + h * tiling.rows[at.part].of_group.divisor();
          outputs.WriteSlot(part, token, at.group * part.heads_per_group + in_group, starts,
                            instance.width);
        }
      }
    }
  }
}

}  // namespace fused_rope::plan
