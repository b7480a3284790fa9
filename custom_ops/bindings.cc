// The Python module `_native`: what the custom-op interface cannot carry, and a way to the same
// kernels that skips Paddle's dispatch when no gradient is wanted.
#include <utility>

#include "pybind11/pybind11.h"
#include "pybind11/stl.h"

#include "custom_ops/errors.h"
#include "custom_ops/kernels/cpu/runtime.h"
#include "custom_ops/rotate/run.h"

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
  py::tuple outputs(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    outputs[i] = ToPython(tensors[i]);
  }
  return outputs;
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

void CheckRotationShapes(const std::vector<std::optional<std::vector<int64_t>>>& inputs,
                         const RotationTuple& attributes) {
  std::vector<std::optional<Shape>> shapes;
  for (const auto& dims : inputs) {
    shapes.push_back(dims ? std::optional(Shape{common::make_ddim(*dims)}) : std::nullopt);
  }
  RotationShapes(shapes).Check(RotationOf(attributes));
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
  module.def("disguise", DisguiseView);
  module.def("adopt_history", AdoptHistory);
  module.def("cpu_threads", cpu::MaxThreads);
  module.def("cpu_uses_avx2", cpu::UsesAvx2);
}

}  // namespace fused_rope
