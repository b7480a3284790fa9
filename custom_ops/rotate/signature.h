// What the rotation takes, and which shapes agree. The op, its sharding rules and the direct
// binding all read their arguments through this.
//
// Saved programs hold these names and their order: never change or remove one.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "custom_ops/kernels/rotate.h"
#include "custom_ops/shape.h"
#include "paddle/utils/any.h"

namespace fused_rope {

constexpr std::array<const char*, kMaxOperands> kOperandNames = {"q", "k", "v"};

// The optional inputs that follow the operands. With none of the first four, angles come from
// the base.
enum AngleInput {
  kCos,          // [rows, width], or [1 or batch, rows, 1, width].
  kSin,          // Likewise.
  kRadians,      // Likewise, in place of cos and sin.
  kFrequencies,  // float64 [axes, width / 2].
  kPositionIds,  // [seq], [1 or batch, seq], or [axes, 1 or batch, seq].
  kAngleInputs,
};
constexpr std::array<const char*, kAngleInputs> kAngleInputNames = {"cos", "sin", "radians",
                                                                    "frequencies", "position_ids"};

// Which of an operand's dimensions is which.
struct Layout {
  const char* name;
  int rank;
  int batch;  // -1 for packed tokens, which have none.
  int seq;
  int heads;

  int64_t BatchOf(const Shape& shape) const { return batch < 0 ? 1 : shape[batch]; }
};

// Paddle has no float64 attribute that works in static programs, so those travel as their bits.
inline const std::vector<std::string> kRotationAttributes = {
    "layout: std::string",      // "bshd", "sbhd", "bhsd" or "thd".
    "pairing: std::string",     // "half" or "adjacent".
    "rotary_start: int",        // Where the window starts in the head.
    "rotary_dim: int",          // Its width. 0: the angle input's, or else the rest of the head.
    "offset: int64_t",          // Added to every position.
    "base_bits: int64_t",       // Gives the frequencies if no input does.
    "amplitude_bits: int64_t",  // Multiplies the cos and sin of frequencies or a base.
    "transposed: bool",         // Apply the transpose, as backward does.
    // Each operand's heads. Backward saves no operand, yet must make zeros for an unused output.
    "heads: std::vector<int>",
};
constexpr size_t kHeadsAttribute = 8;

struct Rotation {
  Layout layout;
  Pairing pairing;
  int rotary_start;
  int rotary_dim;
  int64_t offset;
  double base;
  double amplitude;
  bool transposed;

  static Rotation Parse(const std::string& layout, const std::string& pairing, int rotary_start,
                        int rotary_dim, int64_t offset, int64_t base_bits, int64_t amplitude_bits,
                        bool transposed);
  static Rotation Parse(const std::vector<paddle::any>& attributes);
};

struct RotationShapes {
  std::vector<Shape> operands;
  std::array<std::optional<Shape>, kAngleInputs> angles;

  // `inputs` holds the operands and then the angle inputs.
  explicit RotationShapes(const Shapes& inputs);

  const std::optional<Shape>& table() const {
    return angles[kCos] ? angles[kCos] : angles[kRadians];
  }

  // Raises ValueError unless they agree. Returns the window's width, if that is known.
  int64_t Check(const Rotation& rotation) const;
};

inline int RowDim(const Shape& table) { return table.rank() <= 2 ? 0 : 1; }

}  // namespace fused_rope
