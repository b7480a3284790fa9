// The predictor's mixed-precision pass casts a custom op's 16-bit inputs to float32, and still
// takes its results for 16-bit. A kernel cannot see its results' types. So in a program, an op on
// 16-bit data goes by a second name, with one more attribute: the dtype that it was traced with.
#pragma once

#include "custom_ops/compat/kernel_context.h"
#include "custom_ops/core/op.h"

namespace fused_rope {

inline constexpr char k16BitSuffix[] = "_16bit";
inline constexpr char kTracedDTypeAttribute[] = "traced_dtype: std::string";

inline bool Has16BitName(const Schema& schema) {
  return FUSED_ROPE_PADDLE_HAS_PIR && !schema.variables.empty() && !schema.Has(kInPlace);
}

// The dtype that the first input had when it was traced. Now it has `given`.
inline DataType TracedDType(Op& op, const StoredAttributes& stored, DataType given) {
  if (given != DataType::FLOAT32 || stored.size() == op.DeclareAttributes().size()) return given;
  const bool is_half = paddle::any_cast<const std::string&>(stored.back()) == "float16";
  return is_half ? DataType::FLOAT16 : DataType::BFLOAT16;
}

}  // namespace fused_rope
