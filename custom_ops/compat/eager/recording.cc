#include "custom_ops/compat/eager/recording.h"

#include <optional>
#include <utility>

#include "custom_ops/compat/eager/history.h"
#include "custom_ops/compat/paddle_errors.h"
#include "custom_ops/compat/shards.h"
#include "custom_ops/compat/views.h"
#include "custom_ops/named_op.h"

namespace fused_rope {
namespace {

using egr::egr_utils_api::RegisterGradientHookForTensor;

constexpr char kLinearRecorder[] = "fused_rope_recorder_linear";
constexpr char kRecorder[] = "fused_rope_recorder";

// What RegisterRecorders was given. They are never released, as Python may be gone by then.
struct {
  py::handle run_custom_op, transpose, transpose_without_amp, as_plain;
} python;

bool HasHistory(const Tensor& tensor) { return !egr::EagerUtils::IsLeafTensor(tensor); }

// What is remembered of a tensor that need not stay alive.
struct TensorMeta {
  common::DDim dims;
  DataType dtype;
  std::optional<Geometry> in_span = {};  // If it was saved as its span.
};

// All that backward needs besides the saved tensors.
struct Call {
  std::shared_ptr<const Op> op;
  phi::Place place;
  Orders orders;
  // The inputs, then the outputs for backward. Nothing for an absent input.
  std::vector<std::optional<TensorMeta>> inputs;
  std::vector<TensorMeta> outputs;

  size_t Variables() const { return op->schema().variables.size(); }
  bool IsLinear() const { return op->schema().Has(kLinear); }

  Tensor ZerosIfMissing(const Tensor& gradient, const TensorMeta& meta) const {
    return HoldsData(gradient) ? UnwrapView(gradient) : Zeros(meta.dims, meta.dtype, place);
  }
};

// What Record passes to the recorder's kernel, which runs at once on the same thread.
struct Handover {
  std::shared_ptr<const Call> call;
  Tensors outputs;
};
thread_local Handover* handover = nullptr;

void HandOver(Context* context) {
  WithPaddleErrors([&] {
    Require(handover, "a recorder must be called by fused_rope_paddle itself");
    auto& [call, outputs] = *std::exchange(handover, nullptr);
    // A recorder has as many outputs as any op, and the spare ones must not be empty.
    outputs.resize(context->AllMutablePlainOutput()->size(), outputs[0]);
    SetOutputs(context, outputs);
    // Paddle copies the attributes into the node afterwards, so the call lives as long as that.
    const_cast<paddle::any&>(AttributesOf(context)[0]) = call;
  });
}

const Call& CallOf(Context* context) {
  return *paddle::any_cast<const std::shared_ptr<const Call>&>(AttributesOf(context)[0]);
}

// The inputs of a gradient op are the saved tensors, and then `gradients` more.
Tensors SavedOf(const Call& call, const Tensors& given, size_t gradients) {
  Tensors saved;
  size_t next = 0;
  for (size_t i = call.IsLinear() ? call.Variables() : 0; i < call.inputs.size(); ++i) {
    Tensor& tensor = saved.emplace_back();
    if (!call.inputs[i]) continue;
    RequireSaved(next + gradients < given.size());
    tensor = given[next++];
    if (call.inputs[i]->in_span) tensor = ViewOf(tensor, *call.inputs[i]->in_span);
    // Recomputation gives an empty tensor back without a place.
    if (common::product(call.inputs[i]->dims) == 0) {
      tensor = Allocate(call.inputs[i]->dims, call.inputs[i]->dtype, call.place);
    }
  }
  return saved;
}

size_t MostOutputs() {
  size_t most = 0;
  for (const Schema& schema : Schemas()) most = std::max(most, schema.outputs.size());
  return most;
}

void FirstDerivative(Context* context) {
  static const size_t incoming = MostOutputs();
  WithPaddleErrors([&] {
    const Call& call = CallOf(context);
    const Tensors& given = InputsOf(context);
    Tensors gradients;
    for (const TensorMeta& output : call.outputs) {
      gradients.push_back(call.ZerosIfMissing(given.end()[gradients.size() - incoming], output));
    }
    SetOutputs(context, Backward(*call.op, SavedOf(call, given, incoming), gradients, call.orders));
  });
}

// The gradient of a linear op's gradient is the op itself. It is recorded like any other call, so
// that every higher derivative is exact.
void SecondDerivative(Context* context) {
  WithPaddleErrors([&] {
    const Call& call = CallOf(context);
    const Tensors& given = InputsOf(context);
    Tensors inputs;
    for (size_t i = 0; i < call.Variables(); ++i) {
      inputs.push_back(call.ZerosIfMissing(given.end()[i - call.Variables()], *call.inputs[i]));
    }
    inputs = Joined(inputs, SavedOf(call, given, call.Variables()));
    Tensors outputs = Forward(*call.op, inputs, Outputs::kGradients, call.orders);
    const py::gil_scoped_acquire locked;
    const py::list recorded = Record(call.op, inputs, outputs, call.orders);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (HasHistory(TensorOf(recorded[i])))
        outputs[i] = WithHistoryInMemory(TensorOf(recorded[i]));
    }
    SetOutputs(context, outputs);
  });
}

// The tensors' names are short enough for std::string to copy them without allocating.
void RegisterRecorder(const std::string& name, bool is_linear) {
  using paddle::Grad;
  const std::string variables = paddle::Vec("x"), constants = paddle::Vec("c");
  const Names saved = is_linear ? Names{constants} : Names{variables, constants};
  Names outputs, first, second;
  for (size_t i = 0; i < MostOutputs(); ++i) {
    outputs.push_back("y" + std::to_string(i));
    first.push_back(Grad(outputs[i]));
    second.push_back(Grad(first[i]));
  }
  const auto add = [&](int order, Names inputs, Names results, paddle::KernelFunc kernel) {
    paddle::OpMetaInfoBuilder op(std::string(name), order);
    op.Inputs(std::move(inputs)).Outputs(std::move(results)).Attrs({"call: int"});
    op.SetKernelFn(kernel);
  };
  add(0, {variables, constants}, outputs, HandOver);
  add(1, Joined(saved, first), {Grad(variables)}, FirstDerivative);
  if (is_linear) {
    add(2, {constants, Grad(Grad(variables))}, second, SecondDerivative);
  } else {
    add(2, {variables}, {paddle::New(Grad(variables))}, RaiseForSecondDerivative);
  }
}

// Paddle would copy a view, and with hooks on saved tensors it loses a slice's offset.
bool NeedsSpan(const Tensor& tensor) {
  return tensor.numel() > 0 && (!IsContiguous(tensor) || HasOffset(tensor));
}

Tensor Gathered(const Tensor& distributed) {
  const py::gil_scoped_acquire locked;
  return TensorOf(python.as_plain(ToPython(distributed)));
}

Tensor ForFirstDerivative(const Tensor& gradient) {
  if (!HoldsData(gradient)) return gradient;
  // A gradient has a history under create_graph. It comes from WithOwnNode, so only
  // SecondDerivative makes its own gradient.
  if (HasHistory(gradient)) RegisterGradientHookForTensor(gradient, WithHistoryFromMemory);
  return IsContiguous(gradient) ? gradient : WrapInSpan(gradient);
}

// A transposition that changes nothing, which is the one node that passes a gradient on as it lies.
// AMP casts it in rare settings. Checking for those is slow, so it starts after the first cast.
py::object WithOwnNode(const py::object& output) {
  const Tensor& tensor = TensorOf(output);
  py::list same_order;
  for (int dim = 0; dim < tensor.dims().size(); ++dim) same_order.append(dim);
  static bool amp_has_cast = false;
  if (!amp_has_cast) {
    py::object view = python.transpose(output, same_order);
    if (TensorOf(view).dtype() == tensor.dtype()) return view;
    amp_has_cast = true;
  }
  return python.transpose_without_amp(output, same_order);
}

// A hook on the output wraps a strided gradient in its span, so that Paddle does not copy it. The
// caller's hooks would see the span, so they get a node of their own.
py::object TakingStridedGradients(const py::object& output) {
  const Tensor& tensor = TensorOf(output);
  if (tensor.numel() == 0) return output;  // Paddle 2.6 drops its gradient, and then crashes.
  RegisterGradientHookForTensor(tensor, ForFirstDerivative);
  return WithOwnNode(output);
}

}  // namespace

void RegisterRecorders(py::function run_custom_op, py::function transpose,
                       py::function transpose_without_amp, py::function as_plain) {
  python = {run_custom_op.release(), transpose.release(), transpose_without_amp.release(),
            as_plain.release()};
  RegisterRecorder(kLinearRecorder, true);
  RegisterRecorder(kRecorder, false);
}

py::list Record(std::shared_ptr<const Op> op, const Tensors& inputs, Tensors outputs,
                Orders orders) {
  const Schema& schema = op->schema();
  auto call = std::make_shared<Call>(Call{op, outputs[0].place(), std::move(orders), {}, {}});
  py::list variables, constants;
  const auto add = [&](const Tensor& tensor) {
    const bool is_variable = call->inputs.size() < schema.variables.size();
    std::optional<TensorMeta>& meta = call->inputs.emplace_back();
    if (!tensor.defined()) return;
    meta = {tensor.dims(), tensor.dtype()};
    if (NeedsSpan(tensor)) meta->in_span = Geometry::Of(tensor);
    const Tensor passed = meta->in_span ? SpanOf(tensor) : tensor;
    is_variable ? variables.append(ToPython(passed))
                : constants.append(ToPython(WithoutHistory(passed)));
  };
  for (const Tensor& input : inputs) add(input);
  for (size_t i = schema.outputs.size(); i < outputs.size(); ++i) add(outputs[i]);
  outputs.resize(schema.outputs.size());
  for (const Tensor& output : outputs) call->outputs.push_back({output.dims(), output.dtype()});

  Handover own{call, std::move(outputs)};
  handover = &own;
  const std::shared_ptr<void> forget(nullptr, [](void*) { handover = nullptr; });
  const char* recorder = schema.Has(kLinear) ? kLinearRecorder : kRecorder;
  const py::list all = python.run_custom_op(recorder, variables, constants, 0);
  py::list recorded;
  for (size_t i = 0; i < schema.outputs.size(); ++i) {
    // In a second derivative, it may be that no input wants a gradient, or that they are off.
    py::object output = all[i];
    if (schema.Has(kReadsViews) && HasHistory(TensorOf(output))) {
      output = TakingStridedGradients(output);
    }
    if (HasHistory(TensorOf(output))) AcceptAnyGradient(TensorOf(output));
    recorded.append(output);
  }
  return recorded;
}

void AcceptAnyGradient(const Tensor& output) {
  if (output.is_dense_tensor() && output.numel() == 0) return;
  const auto hook = [zeros = ZerosMaker(output),
                     is_plain = output.is_dense_tensor()](const Tensor& gradient) {
    if (gradient.defined() && gradient.is_dist_tensor()) {
      return is_plain ? Gathered(gradient) : gradient;
    }
    // Paddle refuses a hook that returns data for none. But this is the very tensor that it
    // compares the result with.
    if (!HoldsData(gradient)) const_cast<Tensor&>(gradient) = zeros();
    return gradient;
  };
  RegisterGradientHookForTensor(output, hook);
}

}  // namespace fused_rope
