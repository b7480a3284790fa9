// The rotation of one to three operands by their positions. The inputs are the operands, any
// weights of their norms, and then those of AngleInputs.
#include "custom_ops/ops/rotating_op.h"

namespace fused_rope {
namespace {

void CheckIdsHaveRows(const Work& work, const std::string& name) {
  for (uint32_t batch = 0; batch < work.batch; ++batch) {
    for (uint32_t seq = 0; seq < work.seq; ++seq) {
      const int64_t row = work.angles.positions.At({batch, seq});
      Require(work.angles.HasRow(row), name, " must be in [0, ", work.angles.table_rows,
              "), the rows of the tables, got ", row, " at batch ", batch, ", token ", seq);
    }
  }
}

class Rotate : public RotatingOp {
 public:
  Attributes DeclareAttributes() override {
    return Joined(rotation_.Declare(), {{"transposed", &transposed_}, {"heads", &unread_}});
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Input& q = inputs[0];
    for (size_t i = 0; i < Operands(); ++i) rotation_.layout.CheckOperand(inputs[i], q);
    RotationFor(q.shape[-1]).CheckShapes(q, AnglesIn(inputs));
    const int heads = rotation_.layout.heads;
    CheckWeightShapes(inputs, q.shape[heads], inputs[Operands() - 1].shape[heads], q.shape[-1]);
  }

  void CheckDTypes(const Inputs& inputs) const override {
    CheckWeightDTypes(inputs);
    CheckOperandDTypes(inputs, Operands());
    CheckAngleDTypes(inputs[0], AnglesIn(inputs), TakesRealIds());
  }

  // Heads never mix, so each operand keeps its own sharding of them.
  Alignment Align(const Inputs& inputs) const override {
    const Shape& q = inputs[0].shape;
    const AngleInputs<Input> angles = AnglesIn(inputs);
    Alignment alignment;
    for (size_t i = 0; i < Operands(); ++i) {
      alignment.outputs.push_back(rotation_.LabelsOfTokens(q, angles));
      alignment.outputs[i][rotation_.layout.heads] = kFirstHeadsLabel + i;
    }
    alignment.inputs = alignment.outputs;
    alignment.inputs.resize(inputs.size());
    for (size_t i = schema().variables.size(); i < inputs.size(); ++i) {
      alignment.inputs[i] = rotation_.LabelsOf(inputs[i], q, angles);
    }
    if (Weights() > 0) AlignQkNorm(inputs, rotation_.layout.heads, alignment);
    return alignment;
  }

  std::unique_ptr<Op> Transposed() const override { return WithNegated(&Rotate::transposed_); }

 protected:
  void Parse() override {
    RotatingOp::Parse();
    rotation_.Parse();
  }
  virtual const Rotation& RotationFor(int64_t /*head_dim*/) const { return rotation_; }
  virtual bool TakesRealIds() const { return false; }

  Work RotationOf(const Tensors& inputs, const Tensors& y,
                  const Tensors& x_gradients) const override {
    const Shape q{inputs[0].dims()};
    const Layout& layout = rotation_.layout;
    const AngleInputs<Tensor> angles = AnglesIn(inputs);
    Work work = RotationFor(q[-1]).WorkOf(inputs[0], q, angles);
    work.transposed = transposed_;
    for (size_t i = 0; i < Operands(); ++i) {
      const int heads = inputs[i].dims()[layout.heads];
      if (heads == 0) continue;
      Part& part = work.parts[i] =
          Part::Of(layout.ViewOf(inputs[i]), layout.ViewOf(y[i]), heads, q[-1]);
      if (!x_gradients.empty()) part.x_gradient = layout.ViewOf(x_gradients[i]);
      work.in_place = part.x.data == part.y.data;
    }
    // Reading a GPU's ids would make the host wait, so there the kernel checks them.
    if (angles.table() && angles.ids && angles.ids->is_cpu())
      CheckIdsHaveRows(work, names().back());
    return work;
  }

  Rotation rotation_;
  bool transposed_ = false;  // Apply the transpose, as backward does.

 private:
  template <typename T>
  AngleInputs<T> AnglesIn(const std::vector<T>& inputs) const {
    const T* x = &inputs[schema().variables.size()];
    return {IfGiven(x[0]), IfGiven(x[1]), IfGiven(x[2]), IfGiven(x[3]), IfGiven(x[4])};
  }

  std::vector<int> unread_ = {0};  // The attribute `heads`, which saved programs hold.
};

// RotaryEmbedding's op. It checks the size of a head, which a program may learn only when it runs.
class RotateForLayer : public Rotate {
 public:
  Attributes DeclareAttributes() override {
    return WithQkNormAttributes(
        Joined(rotation_.Declare(), {{"transposed", &transposed_}, {"head_dim", &head_dim_}}));
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Input& q = inputs[0];
    Require(q.shape.rank() == rotation_.layout.rank &&
                (head_dim_ == 0 || MayEqual(q.shape[-1], head_dim_) || IsWindowAlone(q.shape[-1])),
            q.name, " must be laid out as ", rotation_.layout.name, " with a fixed head_dim of ",
            head_dim_, ", got shape ", q.shape);
    Rotate::CheckShapes(inputs);
  }

 protected:
  void Parse() override {
    Rotate::Parse();
    Require(int64_t{rotation_.rotary_start} + rotation_.rotary_dim <= head_dim_,
            "rotary_start and rotary_dim must give a window within head_dim, ", head_dim_, ", got ",
            rotation_.rotary_start, " and ", rotation_.rotary_dim);
    of_window_alone_ = rotation_;
    of_window_alone_.rotary_start = 0;
  }

 private:
  bool TakesRealIds() const override { return true; }

  // Whether a head holds only what rotates, as the k of multi-head latent attention does.
  bool IsWindowAlone(int64_t head_dim) const {
    return rotation_.rotary_start > 0 && head_dim == rotation_.rotary_dim;
  }

  const Rotation& RotationFor(int64_t head_dim) const override {
    return IsWindowAlone(head_dim) ? of_window_alone_ : rotation_;
  }

  int head_dim_ = 0;  // 0 takes any size. Only a sharding rule that is called by name leaves it so.
  Rotation of_window_alone_;
};

// Each letter of `operands` names one.
Schema SchemaOf(const std::string& name, const std::string& operands, unsigned traits = 0) {
  Schema schema{name, {}, {}, {}, kLinear | kReadsViews | traits};
  for (const char operand : operands) {
    schema.variables.emplace_back(1, operand);
    schema.outputs.push_back(schema.variables.back() + "_out");
  }
  for (const char* angle : {"cos", "sin", "radians", "frequencies", "position_ids"}) {
    schema.constants.push_back(angle + kOptional);
  }
  return schema;
}

[[maybe_unused]] const bool kDefined[] = {
    Define<Rotate>(SchemaOf("fused_rope_q", "q")),
    Define<Rotate>(SchemaOf("fused_rope_qk", "qk")),
    Define<Rotate>(SchemaOf("fused_rope_qkv", "qkv")),
    Define<RotateForLayer>(SchemaOf("fused_rope_layer_q", "q")),
    Define<RotateForLayer>(SchemaOf("fused_rope_layer_qk", "qk")),
    Define<RotateForLayer>(SchemaOf("fused_rope_layer_q_inplace", "q", kInPlace)),
    Define<RotateForLayer>(SchemaOf("fused_rope_layer_qk_inplace", "qk", kInPlace)),
    Define<RotateForLayer>(WithQkNorm(1, SchemaOf("fused_rope_layer_q", "q"))),
    Define<RotateForLayer>(WithQkNorm(1, SchemaOf("fused_rope_layer_qk", "qk"))),
    Define<RotateForLayer>(WithQkNorm(2, SchemaOf("fused_rope_layer_qk", "qk"))),
};

}  // namespace
}  // namespace fused_rope
