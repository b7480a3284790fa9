// What the ops that rotate by position have in common: their attributes, and their angle inputs.
#pragma once

#include "custom_ops/core/op.h"

namespace fused_rope {

// Which of an operand's dimensions is which.
struct Layout {
  const char* name;
  int rank;
  int batch;  // -1 for packed tokens, which have none.
  int seq;
  int heads;

  int64_t BatchOf(const Shape& shape) const { return batch < 0 ? 1 : shape[batch]; }
  Strides StridesOf(const Tensor& x) const {
    return {batch < 0 ? 0 : StrideOf(x, batch), StrideOf(x, seq), StrideOf(x, heads),
            StrideOf(x, rank - 1)};
  }

  // Raises unless x is in this layout, and has q's shape in all but the number of heads.
  void CheckOperand(const Input& x, const Input& q) const;
};

Pairing ParsePairing(const std::string& name);

// T is Input or Tensor, and null is one that was left out. With none of the first four, angles
// come from the base.
template <typename T>
struct AngleInputs {
  const T* cos;          // [rows, width], or [1 or batch, rows, 1, width].
  const T* sin;          // Likewise.
  const T* radians;      // Likewise, in place of cos and sin.
  const T* frequencies;  // float64 [axes, width / 2].
  const T* ids;          // [seq], [1 or batch, seq], or [axes, 1 or batch, seq].

  const T* table() const { return cos ? cos : radians; }
};

// The labels of an Alignment.
enum RotationLabel { kBatchLabel, kSeqLabel, kFirstHeadsLabel };

struct Rotation {
  std::string layout_name = "bshd";   // "bshd", "sbhd", "bhsd" or "thd".
  std::string pairing_name = "half";  // "half" or "adjacent".
  int rotary_start = 0;               // Where the window starts in the head.
  int rotary_dim = 0;                 // Its width. 0: the angle input's, or the rest of the head.
  int64_t offset = 0;                 // Added to every position.
  double base = 10000;                // Gives the frequencies if no input does.
  double amplitude = 1;               // Multiplies the cos and sin of frequencies or a base.

  Layout layout{};
  Pairing pairing{};

  Attributes Declare();
  void Parse();

  // `q` is what rotates, in this layout.
  void CheckShapes(const Input& q, const AngleInputs<Input>& angles) const;

  // A kernel sees its shard but not where that lies. So the sequence gets a label only if an input
  // has an entry for each token: the ids or, failing those, tables with exactly one row for each.
  Alignment::Labels LabelsOfTokens(const Shape& q, const AngleInputs<Input>& angles) const;
  Alignment::Labels LabelsOf(const Input& angle, const Shape& q,
                             const AngleInputs<Input>& angles) const;

  // What the kernels take.
  int WidthOf(int64_t head_dim, const AngleInputs<Tensor>& angles) const;
  Angles AnglesOf(DataType data, int width, const AngleInputs<Tensor>& angles) const;
};

void CheckOperandDTypes(const Inputs& inputs, size_t operands);
void CheckAngleDTypes(const Input& q, const AngleInputs<Input>& angles,
                      bool ids_may_be_real = false);
void RequireSameShape(const Input& cos, const Input& sin);

// Raises unless the window is even, not empty, and fits in q's head from `start`.
void CheckWindow(const Input& q, int64_t start, int64_t width, const std::string& width_name);

}  // namespace fused_rope
