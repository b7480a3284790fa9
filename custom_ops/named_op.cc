#include "custom_ops/named_op.h"

#include <array>
#include <utility>

#include "custom_ops/compat/mixed_precision.h"
#include "custom_ops/compat/paddle_errors.h"
#include "custom_ops/core/run.h"
#include "custom_ops/core/stored_op.h"

#ifdef FUSED_ROPE_WITH_SPMD
#include "custom_ops/compat/rules_by_name.h"
#include "spmd_rules/rules.h"
#endif

namespace fused_rope {
namespace {

using Dims = std::vector<int64_t>;

Names WithSuffix(Names names, const std::string& suffix) {
  for (std::string& name : names) name += suffix;
  return names;
}

// A linear op's gradients are ops like itself, which take the gradients in place of its variables.
bool RunsForward(const Schema& schema, int order) { return order == 0 || schema.Has(kLinear); }

std::unique_ptr<Op> OpOfOrder(const Schema& schema, int order, const StoredAttributes& stored) {
  std::unique_ptr<Op> op = ParseOp(schema, stored);
  return order == 1 && schema.Has(kLinear) ? op->Transposed() : std::move(op);
}

Tensors CastTo(const DTypes& dtypes, Tensors tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].dtype() != dtypes[i]) tensors[i] = tensors[i].cast(dtypes[i]);
  }
  return tensors;
}

void Run(const Schema& schema, int order, Context* context) {
  WithPaddleErrors([&] {
    Tensors inputs = InputsOf(context);
    for (Tensor& input : inputs) {
      if (input.defined() && IsPlaceholder(input.dims())) input = {};
    }
    const StoredAttributes& stored = AttributesOf(context);
    const std::unique_ptr<Op> op = OpOfOrder(schema, order, stored);
    if (RunsForward(schema, order)) {
      RequireSaved(inputs.size() >= schema.InputCount());
      const Outputs which = order == 0 ? Outputs::kAlsoForBackward : Outputs::kGradients;
      const Tensors outputs = Forward(*op, inputs, which);
      const DataType traced = TracedDType(*op, stored, inputs[0].dtype());
      return SetOutputs(context, CastTo(op->OutputDTypes(traced), outputs));
    }
    RequireSaved(inputs.size() > schema.outputs.size());
    Require(
        !inputs[0].defined() || TracedDType(*op, stored, inputs[0].dtype()) == inputs[0].dtype(),
        "mixed precision has widened the inputs of a 16-bit gradient op. The program is in 16 ",
        "bits already, so give the predictor PrecisionType.Float32, which leaves it as it is");
    const auto gradients = inputs.end() - schema.outputs.size();
    SetOutputs(context, Backward(*op, {inputs.begin(), gradients}, {gradients, inputs.end()}));
  });
}

// Paddle aborts on any exception while it builds a program. So bad arguments get a guess here, and
// an error from the kernel. Python has asked for the same checks before it added the op.
template <typename T, typename Infer>
std::vector<T> InferOrGuess(const Schema& schema, int order, const std::vector<T>& inputs,
                            const StoredAttributes& stored, Infer&& infer) {
  if (!RunsForward(schema, order)) {
    return {inputs.begin(), inputs.begin() + schema.variables.size()};
  }
  try {
    return infer(*OpOfOrder(schema, order, stored));
  } catch (const ValueError&) {
    return std::vector<T>(schema.OutputCount(), inputs[0]);
  }
}

std::vector<Dims> InferShapes(const Schema& schema, int order, const std::vector<Dims>& shapes,
                              const StoredAttributes& stored) {
  return InferOrGuess(schema, order, shapes, stored, [&](const Op& op) {
    Inputs inputs;
    for (size_t i = 0; i < schema.InputCount(); ++i) {
      const common::DDim dims = common::make_ddim(shapes[i]);
      const bool is_given = !shapes[i].empty() && !IsPlaceholder(dims);  // Absent ones look 0-D.
      inputs.push_back({op.names()[i].c_str(), is_given, {dims}, DataType::UNDEFINED});
    }
    CheckShapes(op, inputs);
    std::vector<Dims> outputs;
    for (const Shape& shape : op.OutputShapes(inputs)) {
      outputs.push_back(common::vectorize(shape.dims));
    }
    return outputs;
  });
}

DTypes InferDTypes(const Schema& schema, int order, const DTypes& dtypes,
                   const StoredAttributes& stored) {
  return InferOrGuess(schema, order, dtypes, stored,
                      [&](Op& op) { return op.OutputDTypes(TracedDType(op, stored, dtypes[0])); });
}

// Paddle takes plain functions, which cannot carry a schema. So each index into Schemas() has a set
// of its own.
constexpr size_t kMaxSchemas = 48;

struct Functions {
  paddle::KernelFunc run;
  paddle::InferShapeFunc infer_shapes;
  paddle::InferDtypeFunc infer_dtypes;
#ifdef FUSED_ROPE_WITH_SPMD
  paddle::InferSpmdFunc rule;
  phi::distributed::InferSpmdFn rule_by_name, reverse_rule_by_name;
#endif
};

template <size_t kIndex, int kOrder>
Functions FunctionsOf() {
  return {
      [](Context* context) { Run(Schemas()[kIndex], kOrder, context); },
      [](auto& shapes, auto&, auto& stored) {
        return InferShapes(Schemas()[kIndex], kOrder, shapes, stored);
      },
      [](auto& dtypes, auto&, auto& stored) {
        return InferDTypes(Schemas()[kIndex], kOrder, dtypes, stored);
      },
#ifdef FUSED_ROPE_WITH_SPMD
      [](auto& tensors, auto& stored) {
        return spmd::Rule(Schemas()[kIndex], kOrder, tensors, stored);
      },
      [](auto& context) { return spmd::RuleByName(Schemas()[kIndex], kOrder, context); },
      [](auto& context) { return spmd::ReverseRuleByName(Schemas()[kIndex], context); },
#endif
  };
}

template <size_t... kIndices>
std::array<Functions, 3> FunctionsOf(const Schema& schema, std::index_sequence<kIndices...>) {
  static const std::array<Functions, 3> all[] = {
      {FunctionsOf<kIndices, 0>(), FunctionsOf<kIndices, 1>(), FunctionsOf<kIndices, 2>()}...};
  size_t index = 0;
  while (&Schemas()[index] != &schema) ++index;
  Require(index < kMaxSchemas, "there are more ops than kMaxSchemas");
  return all[index];
}

std::pair<Names, Names> InputsAndOutputs(const Schema& schema, int order) {
  const std::string grad = paddle::kGradTensorSuffix;
  const Names inputs = Joined(schema.variables, schema.constants);
  const Names of_outputs = WithSuffix(schema.outputs, grad);
  const Names of_variables = WithSuffix(schema.variables, grad);
  if (order == 0) return {inputs, Joined(schema.outputs, schema.for_backward)};
  if (schema.Has(kLinear)) {
    if (order == 1) return {Joined(of_outputs, schema.constants), of_variables};
    return {Joined(WithSuffix(of_variables, grad), schema.constants), WithSuffix(of_outputs, grad)};
  }
  if (order == 1) return {Joined(Joined(inputs, schema.for_backward), of_outputs), of_variables};
  // This second derivative only raises. It has outputs, as a program would otherwise skip it.
  return {{schema.variables[0]},
          Joined(WithSuffix(of_variables, paddle::kDoubleGradNewOutSuffix),
                 WithSuffix(of_outputs, grad))};
}

// This op stands for the gradient of `x` in a static program, and raises if it ever runs.
// `gradient` only places it in the backward part.
void RegisterNoSecondDerivative() {
  paddle::OpMetaInfoBuilder("fused_rope_no_second_derivative", 0)
      .Inputs({"x", "gradient"})
      .Outputs({"out"})
      .SetKernelFn(RaiseForSecondDerivative)
      .SetInferShapeFn([](auto& shapes, auto&, auto&) { return std::vector(1, shapes[0]); })
      .SetInferDtypeFn([](auto& dtypes, auto&, auto&) { return std::vector{dtypes[0]}; });
}

}  // namespace

void RegisterNamedOp(const Schema& schema, const std::string& name, const Names& more_attributes) {
  const auto functions = FunctionsOf(schema, std::make_index_sequence<kMaxSchemas>());
  const std::unique_ptr<Op> blank = Op::Blank(schema);
  Names attributes;
  for (const Attribute& x : blank->DeclareAttributes()) attributes.push_back(x.Declaration());

  for (int order = 0; order <= (schema.variables.empty() ? 0 : 2); ++order) {
    auto [inputs, outputs] = InputsAndOutputs(schema, order);
    paddle::OpMetaInfoBuilder op(std::string(name), order);
    op.Inputs(std::move(inputs)).Outputs(std::move(outputs));
    if (order == 2 && !schema.Has(kLinear)) {
      op.SetKernelFn(RaiseForSecondDerivative);
      break;
    }
    const Functions& own = functions[order];
    op.Attrs(Joined(attributes, more_attributes))
        .SetKernelFn(own.run)
        .SetInferShapeFn(own.infer_shapes);
    // Paddle 2.6 refuses dtype inference for gradient ops. The programs of Paddle 3, PIR, need it.
    if (order == 0 || FUSED_ROPE_PADDLE_HAS_PIR) op.SetInferDtypeFn(own.infer_dtypes);
#ifdef FUSED_ROPE_WITH_SPMD
    op.SetInferSpmdFn(own.rule);
    if (order == 0) RegisterRuleByName(name, own.rule_by_name, own.reverse_rule_by_name);
    if (order == 1) RegisterRuleByName(name + "_grad", own.rule_by_name, nullptr);
#endif
  }
}

void RegisterNamedOps() {
  static bool is_done = false;
  if (std::exchange(is_done, true)) return;
  for (const Schema& schema : Schemas()) {
    RegisterNamedOp(schema, schema.name);
    if (Has16BitName(schema)) {
      RegisterNamedOp(schema, schema.name + k16BitSuffix, {kTracedDTypeAttribute});
    }
  }
  RegisterNoSecondDerivative();
}

void RaiseForSecondDerivative(Context*) {
  PADDLE_THROW(phi::errors::Unimplemented(
      "the fused norm and softmax ops, and tables that get a gradient, have no second derivative"));
}

void RequireSaved(bool are_there) {
  Require(are_there, "what this backward needs was freed by an earlier one. ",
          "Pass that one retain_graph=True");
}

}  // namespace fused_rope
