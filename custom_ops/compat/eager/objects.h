// Between Python's tensors and those of C++.
#pragma once

#include "pybind11/pybind11.h"

#include "custom_ops/compat/undeclared.h"
#include "custom_ops/core/errors.h"
#include "custom_ops/core/tensors.h"

namespace fused_rope {

namespace py = pybind11;

inline bool IsTensor(py::handle object) { return paddle::pybind::PyCheckTensor(object.ptr()); }

inline Tensor& TensorOf(py::handle object) {
  Require<TypeError>(IsTensor(object), "expected a tensor, got ", Py_TYPE(object.ptr())->tp_name);
  return paddle::pybind::CastPyArg2Tensor(object.ptr(), 0);
}

inline py::object ToPython(const Tensor& tensor) {
  return py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(tensor, false));
}

inline py::list ToPython(const Tensors& tensors) {
  py::list objects(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) objects[i] = ToPython(tensors[i]);
  return objects;
}

}  // namespace fused_rope
