// Where each token's rotation comes from.
#pragma once

#include <cmath>

#include "custom_ops/kernels/types.h"

namespace fused_rope {

// kHalf pairs element i of the window with element i + width / 2; kAdjacent pairs 2i with 2i + 1.
enum class Pairing : int { kHalf, kAdjacent };

// A token's position is `offset` plus its id or, without ids, plus its index in the sequence.
struct Positions {
  const void* ids;
  bool ids_are_64_bit;
  bool ids_are_floating;  // Never with tables.
  int axes;
  int64_t axis_stride;
  int64_t batch_stride;
  int64_t seq_stride;
  int64_t offset;

  FUSED_ROPE_INLINE int64_t IndexOf(Token token) const {
    return token.batch * batch_stride + token.seq * seq_stride;
  }

  FUSED_ROPE_INLINE int64_t At(Token token, int axis = 0) const {
    if (ids == nullptr) return uint64_t{token.seq} + offset;
    const int64_t i = axis * axis_stride + IndexOf(token);
    const uint64_t id =
        ids_are_64_bit ? static_cast<const int64_t*>(ids)[i] : static_cast<const int32_t*>(ids)[i];
    int64_t position = id + offset;  // Unsigned: any id is safe.
#ifdef __CUDA_ARCH__
    // Keeps the sum in this branch. A load that is used after the branch shares a scoreboard with
    // the data's, so even without ids the angles would wait for the data.
    asm volatile("" : "+l"(position));
#endif
    return position;
  }

  // For angles that are computed. Unlike At, it takes floating-point ids too.
  FUSED_ROPE_INLINE double RealAt(Token token, int axis = 0) const {
    if (!ids_are_floating) return At(token, axis);
    const int64_t i = axis * axis_stride + IndexOf(token);
    return offset + (ids_are_64_bit ? static_cast<const double*>(ids)[i]
                                    : static_cast<double>(static_cast<const float*>(ids)[i]));
  }
};

// One row per position, one column per element of the rotary window.
struct Table {
  const void* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t column_stride;

  FUSED_ROPE_INLINE int64_t RowOffset(Token token, int64_t row) const {
    return token.batch * batch_stride + row * row_stride;
  }
};

enum class AngleSource : int {
  kCosSin,       // Tables `cos` and `sin`.
  kRadians,      // The table `radians`.
  kFrequencies,  // angle[pair] = sum over axes of position[axis] * frequencies[axis][pair].
  kBase,         // angle[pair] = position * base^(-2 * pair / width).
};

constexpr int kOctet = 8, kListedOctets = 32;

struct Angles {
  AngleSource source;
  Positions positions;

  Table cos;
  Table sin;
  Table radians;
  int64_t table_rows;
  bool tables_are_wide;  // Entries have the arithmetic type, not the data's. Always for kRadians.
  bool per_pair;         // kCosSin: a column for each pair, which both of its elements use.
  bool negates_sin;      // Turn the other way.

  const double* frequencies;  // Contiguous [positions.axes, pairs], in radians per position.
  double amplitude;           // Multiplies the cos and sin that are computed.

  // kBase: log2 of the ratio of each frequency to the one before. On a GPU a float64 exp2 costs
  // more than all the rest of a pair, so the first eight are listed, and then every eighth. Wider
  // windows than the lists reach do without them.
  double log2_ratio;
  double first_octet[kOctet];
  double octet_starts[kListedOctets];

  void SetBase(double base, int width) {
    log2_ratio = -2 * std::log2(base) / width;
    for (int i = 0; i < kOctet; ++i) first_octet[i] = std::exp2(i * log2_ratio);
    for (int i = 0; i < kListedOctets && i * kOctet < width / 2; ++i) {
      octet_starts[i] = std::exp2(i * kOctet * log2_ratio);
    }
  }

  // With a row for each token.
  static Angles OfTables(const Table& cos, const Table& sin, int64_t rows, bool are_wide) {
    Angles angles{};
    angles.source = AngleSource::kCosSin;
    angles.positions.axes = 1;
    angles.cos = cos;
    angles.sin = sin;
    angles.table_rows = rows;
    angles.tables_are_wide = are_wide;
    return angles;
  }

  bool VaryByBatch() const {
    return positions.batch_stride || cos.batch_stride || sin.batch_stride || radians.batch_stride;
  }
  FUSED_ROPE_INLINE bool ReadsTables() const {
    return source == AngleSource::kCosSin || source == AngleSource::kRadians;
  }
  FUSED_ROPE_INLINE bool HasRow(int64_t row) const { return row >= 0 && row < table_rows; }
};

// Angles are reduced as float64 turns, whose fraction is exact. That keeps far positions accurate.
constexpr double kTurnsPerRadian = 0.15915494309189533577;

}  // namespace fused_rope
