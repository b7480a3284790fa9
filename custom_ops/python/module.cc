// The Python module `_native`. python/fused_rope_paddle/_native.pyi describes it.
#include <algorithm>
#include <optional>

#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

#include "custom_ops/compat/eager/recording.h"
#include "custom_ops/compat/eager/registry.h"
#include "custom_ops/compat/mixed_precision.h"
#include "custom_ops/compat/shards.h"
#include "custom_ops/kernels/cpu/runtime.h"
#include "custom_ops/named_op.h"

namespace fused_rope {
namespace {

using SharedOp = std::shared_ptr<Op>;

auto Setter(const py::dict& values) {
  return [&values](const Attributes& attributes) {
    for (const auto& entry : values) {
      const auto name = entry.first.cast<std::string_view>();
      const auto found = std::find_if(attributes.begin(), attributes.end(),
                                      [&](const Attribute& x) { return name == x.name; });
      Require<TypeError>(found != attributes.end(), "the op has no attribute ", name);
      found->Visit(
          [&](auto& member) { member = entry.second.cast<std::decay_t<decltype(member)>>(); });
    }
  };
}

SharedOp MakeOp(const std::string& name, const py::dict& attributes,
                const std::map<std::string, std::string>& input_names) {
  SharedOp op = Op::Make(SchemaNamed(name), Setter(attributes));
  for (std::string& own : op->names()) {
    if (input_names.count(own)) own = input_names.at(own);
  }
  return op;
}

py::dict StoredAttributesOf(Op& op) {
  py::dict stored;
  for (const Attribute& attribute : op.DeclareAttributes()) {
    stored[attribute.StoredName().c_str()] =
        attribute.Visit([](auto& member) { return py::cast(AsStored(member)); });
  }
  return stored;
}

enum Finding { kVariableWantsGradient = 1, kConstantWantsGradient = 2, kNotPlain = 4 };

int Survey(const Op& op, const py::tuple& inputs) {
  static const py::handle stop_gradient = PyUnicode_InternFromString("stop_gradient");
  int findings = 0;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const py::handle input = PyTuple_GET_ITEM(inputs.ptr(), i);
    if (input.is_none() && op.schema().IsOptional(i)) continue;
    if (!IsTensor(input) || TensorOf(input).is_dist_tensor()) return kNotPlain;
    if (input.attr(stop_gradient).ptr() == Py_True) continue;
    findings |= i < op.schema().variables.size() ? kVariableWantsGradient : kConstantWantsGradient;
  }
  return findings;
}

// None is an input that was left out, as is each after the end of the tuple.
Tensors TensorsOf(const Op& op, const py::tuple& inputs) {
  Tensors tensors(op.schema().InputCount());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const py::handle input = PyTuple_GET_ITEM(inputs.ptr(), i);
    if (!input.is_none()) tensors.at(i) = TensorOf(input);
  }
  return tensors;
}

Tensors ForwardUnlocked(const Op& op, Tensors& inputs, Outputs which, const Orders& orders) {
  const py::gil_scoped_release unlocked;
  return Forward(op, inputs, which, op.output_orders.empty() ? orders : op.output_orders);
}

SharedOp Changed(const SharedOp& op, const py::dict& changes) {
  return changes.empty() ? op : op->With(Setter(changes));
}

SharedOp WithOutputOrders(const Op& op, const std::vector<std::vector<int64_t>>& orders) {
  const SharedOp copy = op.With([](const Attributes&) {});
  for (const auto& strides : orders) copy->output_orders.push_back(common::make_ddim(strides));
  return copy;
}

py::list RunOp(const SharedOp& own, const py::tuple& inputs, const py::dict& changes) {
  const SharedOp op = Changed(own, changes);
  Tensors tensors = TensorsOf(*op, inputs);
  return ToPython(ForwardUnlocked(*op, tensors, Outputs::kOwn, OrdersOf(*op, tensors)));
}

py::list RecordOp(const SharedOp& own, const py::tuple& inputs, const py::dict& changes) {
  const SharedOp op = Changed(own, changes);
  Tensors tensors = TensorsOf(*op, inputs);
  const Orders orders = OrdersOf(*op, tensors);
  Tensors outputs = ForwardUnlocked(*op, tensors, Outputs::kAlsoForBackward, orders);
  return Record(op, tensors, std::move(outputs), orders);
}

py::list OnFirstDevice(const Op& op, const py::tuple& inputs) {
  Tensors tensors = TensorsOf(op, inputs);
  BringToFirstDevice(op, tensors);
  py::list objects(inputs);
  for (size_t i = 0; i < objects.size(); ++i) {
    const bool has_moved =
        HasPlace(tensors[i]) && tensors[i].place() != TensorOf(inputs[i]).place();
    if (has_moved) objects[i] = ToPython(tensors[i]);
  }
  return objects;
}

// Equal for tensors of one dtype, shape, order in memory and kind of device.
py::bytes OutlineOf(py::handle object) {
  const Tensor& tensor = TensorOf(object);
  std::string bytes(1, static_cast<char>(tensor.dtype()));
  const auto add = [&](const common::DDim& x) {
    bytes.append(reinterpret_cast<const char*>(x.Get()), std::max(x.size(), 0) * sizeof(int64_t));
  };
  if (tensor.defined()) add(tensor.dims());
  if (HoldsData(tensor) && tensor.is_dense_tensor()) {
    add(tensor.strides());
    bytes += static_cast<char>(tensor.place().GetType());
  }
  return bytes;
}

DataType DTypeNamed(const std::string& name) {
  for (int i = 1; i < static_cast<int>(DataType::NUM_DATA_TYPES); ++i) {
    std::ostringstream text;
    text << static_cast<DataType>(i);
    if (text.str() == name) return static_cast<DataType>(i);
  }
  throw TypeError("there is no dtype " + name);
}

using Description = std::optional<std::pair<std::vector<int64_t>, std::string>>;

void CheckOp(const Op& op, const std::vector<Description>& descriptions) {
  Inputs inputs;
  for (const std::string& name : op.names()) {
    const Description& x = descriptions.at(inputs.size());
    inputs.push_back(
        x ? Input{name.c_str(), true, {common::make_ddim(x->first)}, DTypeNamed(x->second)}
          : Input{name.c_str(), false, {}, DataType::UNDEFINED});
  }
  CheckShapes(op, inputs);
  op.CheckDTypes(inputs);
}

void BindSchema(py::module_& module) {
  py::class_<Schema>(module, "Schema", py::module_local())
      .def_readonly("name", &Schema::name)
      .def_readonly("variables", &Schema::variables)
      .def_readonly("constants", &Schema::constants)
      .def_readonly("outputs", &Schema::outputs)
      .def_readonly("for_backward", &Schema::for_backward)
      .def_property_readonly("is_linear", [](const Schema& x) { return x.Has(kLinear); })
      .def_property_readonly("has_16_bit_name", Has16BitName)
      .def_property_readonly("attributes", [](const Schema& schema) {
        return py::list(StoredAttributesOf(*Op::Blank(schema)));
      });
  module.def("schemas", Schemas, py::return_value_policy::reference);
}

void BindOp(py::module_& module) {
  py::class_<Op, SharedOp>(module, "Op", py::module_local())
      .def(py::init(&MakeOp))
      .def_property_readonly("input_names", [](const Op& op) { return op.names(); })
      .def("stored_attributes", StoredAttributesOf)
      .def("replace", Changed)
      .def("with_output_orders", WithOutputOrders)
      .def("survey", Survey)
      .def("check", CheckOp)
      .def("on_first_device", OnFirstDevice)
      .def("run", RunOp)
      .def("record", RecordOp);
  module.attr("VARIABLE_WANTS_GRADIENT") = +kVariableWantsGradient;
  module.attr("CONSTANT_WANTS_GRADIENT") = +kConstantWantsGradient;
  module.attr("NOT_PLAIN") = +kNotPlain;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TypeError& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
  });

  BindSchema(module);
  BindOp(module);
  module.def("offer_recorders", RegisterRecorders);
  module.def("offer_alias",
             [](const Schema& schema, const std::string& name) { RegisterNamedOp(schema, name); });
  module.def("register_for_programs", RegisterForPrograms);
  module.def("accept_any_gradient", [](py::handle output) { AcceptAnyGradient(TensorOf(output)); });
  module.def("adopt_history", [](py::handle target, py::handle source) {
    AdoptHistory(TensorOf(target), TensorOf(source));
  });
  module.def("outline_of", OutlineOf);
  module.def("cpu_threads", cpu::MaxThreads);
  module.def("cpu_uses_avx2", cpu::UsesAvx2);
}

}  // namespace fused_rope
