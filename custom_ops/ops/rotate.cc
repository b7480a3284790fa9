// The rotation of one to three operands by their positions.
#include <algorithm>

#include "custom_ops/ops/normalised.h"

namespace fused_rope {
namespace {

void CheckIdsHaveRows(const RotateParams& params, const std::string& name) {
  for (uint32_t batch = 0; batch < params.batch; ++batch) {
    for (uint32_t seq = 0; seq < params.seq; ++seq) {
      const int64_t row = params.angles.positions.At({batch, seq});
      Require(params.angles.HasRow(row), name, " must be in [0, ", params.angles.table_rows,
              "), the rows of the tables, got ", row, " at batch ", batch, ", token ", seq);
    }
  }
}

class Rotate : public Op {
 public:
  Attributes DeclareAttributes() override {
    return Joined(rotation_.Declare(), {{"transposed", &transposed_}, {"heads", &unread_}});
  }

  void CheckShapes(const Inputs& inputs) const override {
    const Input& q = inputs[0];
    for (size_t i = 0; i < Operands(); ++i) rotation_.layout.CheckOperand(inputs[i], q);
    RotationOf(q.shape[-1]).CheckShapes(q, AnglesIn(inputs));
  }

  void CheckDTypes(const Inputs& inputs) const override {
    CheckOperandDTypes(inputs, Operands());
    CheckAngleDTypes(inputs[0], AnglesIn(inputs), TakesRealIds());
  }

  Shapes OutputShapes(const Inputs& inputs) const override {
    return FirstShapes(inputs, Operands());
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
    for (size_t i = Operands(); i < inputs.size(); ++i) {
      alignment.inputs.push_back(rotation_.LabelsOf(inputs[i], q, angles));
    }
    return alignment;
  }

  void Launch(const Tensors& inputs, Tensors& outputs, const Device& device) const override {
    if (HasElements(outputs)) device.Run(Plan(inputs, outputs));
  }

  std::unique_ptr<Op> Transposed() const override { return WithNegated(&Rotate::transposed_); }

 protected:
  void Parse() override { rotation_.Parse(); }
  virtual const Rotation& RotationOf(int64_t /*head_dim*/) const { return rotation_; }
  virtual bool TakesRealIds() const { return false; }
  int HeadsDim(const Inputs&) const { return rotation_.layout.heads; }

  RotateParams Plan(const Tensors& inputs, const Tensors& outputs) const {
    const Shape q{inputs[0].dims()};
    const Rotation& rotation = RotationOf(q[-1]);
    const Layout& layout = rotation.layout;
    RotateParams params{};
    for (size_t i = 0; i < Operands(); ++i) {
      if (inputs[i].numel() == 0) continue;
      params.operands[i] = {DataOf(inputs[i]), DataOf(outputs[i]), layout.StridesOf(inputs[i]),
                            layout.StridesOf(outputs[i]),
                            static_cast<int>(inputs[i].dims()[layout.heads])};
      params.in_place = params.operands[i].in == params.operands[i].out;
    }

    const AngleInputs<Tensor> angles = AnglesIn(inputs);
    params.dtype = DTypeOf(inputs[0]);
    params.batch = layout.BatchOf(q);
    params.seq = q[layout.seq];
    params.head_dim = q[-1];
    params.pairing = rotation.pairing;
    params.rotary_start = rotation.rotary_start;
    params.rotary_dim = rotation.WidthOf(q[-1], angles);
    params.angles = rotation.AnglesOf(inputs[0].dtype(), params.rotary_dim, angles);
    params.transposed = transposed_;
    // Reading a GPU's ids would make the host wait, so there the kernel checks them.
    if (angles.table() && angles.ids && angles.ids->is_cpu())
      CheckIdsHaveRows(params, names().back());
    return params;
  }

  Rotation rotation_;
  bool transposed_ = false;  // Apply the transpose, as backward does.

 private:
  size_t Operands() const { return schema().outputs.size(); }

  template <typename T>
  AngleInputs<T> AnglesIn(const std::vector<T>& inputs) const {
    const T* x = &inputs[Operands()];
    return {IfGiven(x[0]), IfGiven(x[1]), IfGiven(x[2]), IfGiven(x[3]), IfGiven(x[4])};
  }

  std::vector<int> unread_ = {0};  // Saved programs hold each operand's head count here.
};

// RotaryEmbedding's. It knows the size of a head, which a program may learn only when it runs.
class RotateForLayer : public Rotate {
 public:
  Attributes DeclareAttributes() override {
    return Joined(rotation_.Declare(), {{"transposed", &transposed_}, {"head_dim", &head_dim_}});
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

  // As the k of multi-head latent attention is.
  bool IsWindowAlone(int64_t head_dim) const {
    return rotation_.rotary_start > 0 && head_dim == rotation_.rotary_dim;
  }

  const Rotation& RotationOf(int64_t head_dim) const override {
    return IsWindowAlone(head_dim) ? of_window_alone_ : rotation_;
  }

  int head_dim_ = 0;  // Left so only by the sharding rules by name, which take any.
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
    Define<Normalised<RotateForLayer>>(WithWeights(1, SchemaOf("fused_rope_layer_q", "q"))),
    Define<Normalised<RotateForLayer>>(WithWeights(1, SchemaOf("fused_rope_layer_qk", "qk"))),
    Define<Normalised<RotateForLayer>>(WithWeights(2, SchemaOf("fused_rope_layer_qk", "qk"))),
};

}  // namespace
}  // namespace fused_rope
