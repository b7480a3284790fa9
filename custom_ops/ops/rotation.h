// What the ops that rotate by position have in common: their attributes, and their angle inputs.
#pragma once

#include "custom_ops/core/op.h"
#include "custom_ops/ops/pairing.h"
#include "custom_ops/ops/tables.h"

namespace fused_rope {

// An operand's order of dimensions. Packed tokens have no batch.
struct Layout : Walk {
  const char* name;
  int rank;

  int64_t BatchOf(const Shape& shape) const { return ExtentOf(shape, batch); }

  // Raises unless x is in this layout, and has q's shape in all but the number of heads.
  void CheckOperand(const Input& x, const Input& q) const;
};

// The labels of an Alignment.
enum RotationLabel { kBatchLabel, kSeqLabel, kFirstHeadsLabel };

struct Rotation {
  std::string layout_name = "bshd";  // "bshd", "sbhd", "bhsd" or "thd".
  PairingAttribute pairing;          // "half" or "adjacent".
  int rotary_start = 0;              // Where the window starts in the head.
  int rotary_dim = 0;                // Its width. 0: the angle input's, or the rest of the head.
  int64_t offset = 0;                // Added to every position.
  double base = 10000;               // Gives the frequencies if no input does.
  double amplitude = 1;              // Multiplies the cos and sin of frequencies or a base.

  Layout layout{};

  Attributes Declare();
  void Parse();

  // `q` is the first operand, which has this layout.
  void CheckShapes(const Input& q, const AngleInputs<Input>& angles) const;

  // A kernel sees its shard but not where that lies. So the sequence gets a label only if an input
  // has an entry for each token: the ids or, failing those, tables with exactly one row for each.
  Alignment::Labels LabelsOfTokens(const Shape& q, const AngleInputs<Input>& angles) const;
  Alignment::Labels LabelsOf(const Input& angle, const Shape& q,
                             const AngleInputs<Input>& angles) const;

  // All but the parts, for an operand of q's shape and the dtype of `data`.
  Work WorkOf(const Tensor& data, const Shape& q, const AngleInputs<Tensor>& angles) const;
};

void CheckOperandDTypes(const Inputs& inputs, size_t operands);
void CheckAngleDTypes(const Input& q, const AngleInputs<Input>& angles,
                      bool ids_may_be_real = false);
void RequireSameShape(const Input& cos, const Input& sin);

// Raises unless the window is even, not empty, and fits in q's head from `start`.
void CheckWindow(const Input& q, int64_t start, int64_t width, const std::string& width_name);

}  // namespace fused_rope
