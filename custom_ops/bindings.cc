// The Python module `_native`: what the custom-op interface cannot carry, and a way to the same
// kernels that skips Paddle's dispatch when no gradient is wanted.
#include <utility>

#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

#include "custom_ops/errors.h"
#include "custom_ops/kernels/cpu/runtime.h"
#include "custom_ops/norm_rotate/run.h"
#include "custom_ops/rotate/run.h"
#include "custom_ops/softmax/run.h"

// From libpaddle. Its header for these drags in half of ATen in CUDA builds.
namespace paddle::pybind {
bool PyCheckTensor(PyObject* object);
Tensor& CastPyArg2Tensor(PyObject* object, Py_ssize_t argument);
PyObject* ToPyObject(const Tensor& tensor, bool none_if_uninitialized);
}  // namespace paddle::pybind

namespace fused_rope {
namespace {

namespace py = pybind11;

Tensor& TensorOf(py::handle object) {
  Require<TypeError>(paddle::pybind::PyCheckTensor(object.ptr()), "expected a tensor, got ",
                     Py_TYPE(object.ptr())->tp_name);
  return paddle::pybind::CastPyArg2Tensor(object.ptr(), 0);
}

// None becomes an undefined tensor.
std::vector<Tensor> TensorsOf(std::initializer_list<py::tuple> groups) {
  std::vector<Tensor> tensors;
  tensors.reserve(kMaxOperands + kAngleInputs);
  for (const py::tuple& group : groups) {
    for (const py::handle object : group) {
      tensors.push_back(object.is_none() ? Tensor() : TensorOf(object));
    }
  }
  return tensors;
}

py::object ToPython(const Tensor& tensor) {
  return py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(tensor, false));
}

py::tuple ToPython(const std::vector<Tensor>& tensors) {
  py::tuple objects(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) objects[i] = ToPython(tensors[i]);
  return objects;
}

using DimsList = std::vector<std::optional<std::vector<int64_t>>>;

using fused_rope::ShapesOf;

Shapes ShapesOf(const DimsList& inputs) {
  Shapes shapes;
  for (const auto& dims : inputs) {
    shapes.push_back(dims ? std::optional(Shape{common::make_ddim(*dims)}) : std::nullopt);
  }
  return shapes;
}

using RotationTuple =
    std::tuple<std::string, std::string, int, int, int64_t, int64_t, int64_t, bool>;

Rotation RotationOf(const RotationTuple& attributes) {
  return std::apply([](const auto&... values) { return Rotation::Parse(values...); }, attributes);
}

py::tuple RotateViews(const py::tuple& operands, const py::tuple& angles,
                      const RotationTuple& attributes) {
  std::vector<Tensor> tensors = TensorsOf({operands, angles});
  {
    const py::gil_scoped_release unlocked;
    tensors = Rotate(tensors, RotationOf(attributes));
  }
  return ToPython(tensors);
}

void RotateViewsInPlace(const py::tuple& operands, const py::tuple& angles,
                        const RotationTuple& attributes) {
  const std::vector<Tensor> tensors = TensorsOf({operands, angles});
  const py::gil_scoped_release unlocked;
  RotateInPlace(tensors, RotationOf(attributes));
}

py::object DisguiseView(const py::object& view) { return ToPython(Disguise(TensorOf(view))); }

void AdoptHistory(const py::object& target, const py::object& source) {
  TensorOf(target).set_autograd_meta(TensorOf(source).mutable_autograd_meta());
}

void CheckRotationShapes(const DimsList& inputs, const RotationTuple& attributes) {
  RotationShapes(ShapesOf(inputs)).Check(RotationOf(attributes));
}

const NormOp& NormOpNamed(const std::string& name) {
  Require(name == RmsNormRope().name || name == SplitQkv().name, "there is no op ", name);
  return name == RmsNormRope().name ? RmsNormRope() : SplitQkv();
}

// With the types that the op declares, as Paddle would pass them.
Attributes AttributesOf(const NormOp& op, const py::tuple& values) {
  Attributes attributes;
  for (const std::string& declared : op.attributes) {
    const std::string_view type = std::string_view(declared).substr(declared.find(' ') + 1);
    const py::object value = values[attributes.size()];
    attributes.push_back(type == "std::string" ? paddle::any(value.cast<std::string>())
                         : type == "int"       ? paddle::any(value.cast<int>())
                         : type == "int64_t"   ? paddle::any(value.cast<int64_t>())
                                               : paddle::any(value.cast<float>()));
  }
  return attributes;
}

py::tuple RunNormOp(const std::string& name, const py::tuple& inputs, const py::tuple& values) {
  const NormOp& op = NormOpNamed(name);
  const Attributes attributes = AttributesOf(op, values);
  std::vector<Tensor> tensors = TensorsOf({inputs});
  {
    const py::gil_scoped_release unlocked;
    op.check(ShapesOf(tensors), attributes);  // They are whole, and the plan would take shards.
    tensors = NormForward(op, tensors, attributes);
  }
  return ToPython(tensors);
}

void CheckNormShapes(const std::string& name, const DimsList& inputs, const py::tuple& values) {
  const NormOp& op = NormOpNamed(name);
  op.check(ShapesOf(inputs), AttributesOf(op, values));
}

using SoftmaxTuple = std::tuple<int64_t, float, bool, bool>;

py::object RunSoftmax(const py::tuple& inputs, const SoftmaxTuple& attributes) {
  std::vector<Tensor> tensors = TensorsOf({inputs});
  tensors.resize(kSoftmaxInputs);
  {
    const py::gil_scoped_release unlocked;
    tensors = SoftmaxForward(tensors, std::apply(SoftmaxOptions::Parse, attributes), false);
  }
  return ToPython(tensors[0]);
}

void CheckSoftmax(DimsList inputs, const SoftmaxTuple& attributes) {
  std::apply(SoftmaxOptions::Parse, attributes);
  inputs.resize(kSoftmaxInputs);
  CheckSoftmaxShapes(ShapesOf(inputs));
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

  module.def("rotate", RotateViews);
  module.def("rotate_in_place", RotateViewsInPlace);
  module.def("check_rotation_shapes", CheckRotationShapes);
  module.def("run_norm_op", RunNormOp);
  module.def("check_norm_shapes", CheckNormShapes);
  module.def("softmax", RunSoftmax);
  module.def("check_softmax", CheckSoftmax);
  module.def("disguise", DisguiseView);
  module.def("adopt_history", AdoptHistory);
  module.def("cpu_threads", cpu::MaxThreads);
  module.def("cpu_uses_avx2", cpu::UsesAvx2);
}

}  // namespace fused_rope
