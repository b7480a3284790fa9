// rms_norm_rope and split_qkv are one kernel seen in two ways, and a NormOp is such a way.
//
// An op's inputs are x, its weights, and its constants. Its gradient's are those and then each
// output's gradient. Saved programs hold these names and their order: never change or remove one.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "custom_ops/kernels/norm_rotate.h"
#include "custom_ops/tensors.h"

namespace fused_rope {

constexpr int kMaxNormWidth = 32768;

// Every such op's attributes start with these.
enum CommonAttribute {
  kEps,
  kScale,
  // "" for x's dtype, or "float8_e4m3fn". "float8_bits" stores the latter as uint8, through which
  // a Paddle without that dtype can test the conversion.
  kOutDType,
  kCommonAttributes,
};

inline std::vector<std::string> AfterCommonAttributes(std::vector<std::string> own) {
  own.insert(own.begin(), {"eps: float", "scale: float", "out_dtype: std::string"});
  return own;
}

template <typename T>
const T& AttributeAt(const Attributes& attributes, int index) {
  return paddle::any_cast<const T&>(attributes.at(index));
}

// What the sharding rule needs to know.
struct Alignment {
  using Dims = std::map<int, int>;  // From a tensor's dimensions to those of x that they run along.
  std::vector<Dims> constants;
  Dims outputs;  // x may be sharded along these alone.
  // Where that includes x's last: it is made of this many pieces, which shards must share evenly.
  int64_t pieces;
};

struct NormPlan {
  NormRotateParams params;  // Without the addresses of data and the common attributes.
  std::vector<std::pair<int, const char*>> weights;  // Each one's part and name.
};

struct NormOp {
  std::string name;
  const char* x_name;
  int max_weights;
  std::vector<std::string> constants;
  std::vector<std::string> outputs;
  std::vector<std::string> attributes;

  // Raises ValueError unless the shapes of the whole tensors agree.
  void (*check)(const Shapes& inputs, const Attributes& attributes);
  // Does not raise, even for what `check` refuses.
  std::vector<Shape> (*output_shapes)(const Shape& x, const Attributes& attributes);
  // Checks its inputs, which may be shards.
  NormPlan (*plan)(const std::vector<Tensor>& inputs, const Attributes& attributes);
  // Needs what `check` accepts.
  Alignment (*align)(const Shapes& inputs, const Attributes& attributes);

  size_t WeightsAmong(size_t inputs) const { return inputs - 1 - constants.size(); }
};

// Functions, because the ops are registered while other statics are still being made.
const NormOp& RmsNormRope();
const NormOp& SplitQkv();

void CheckWeightShape(const std::optional<Shape>& weight, const char* name, int64_t width);

}  // namespace fused_rope
