// The one entry point from Python: reads each argument, checks its device, and runs a kernel without the GIL.
#include <pybind11/pybind11.h>

#include <algorithm>

#include "binding.h"

#ifndef SB_DEVICE_TEST
#define SB_DEVICE_TEST "is_cpu"
#endif

namespace py = pybind11;

namespace sb {

std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

namespace {

// Python objects needed on every call. They live as long as the process.
class Reader {
 public:
  Reader() {
    const py::module_ torch = py::module_::import("torch");
    tensor_type_ = py::object(torch.attr("Tensor")).release();
    const std::pair<const char*, DType> names[] = {{"float32", DType::kFloat32},   {"float16", DType::kFloat16},
                                                   {"bfloat16", DType::kBFloat16}, {"float64", DType::kFloat64},
                                                   {"int64", DType::kInt64},       {"int32", DType::kInt32},
                                                   {"uint8", DType::kUInt8}};
    for (const auto& [name, dtype] : names) dtypes_.emplace_back(py::object(torch.attr(name)).release(), dtype);
  }

  Argument read(py::handle value) const {
    Argument argument;
    if (PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
      argument.tensor = read_tensor(value);
    } else if (PyIndex_Check(value.ptr())) {
      argument.kind = Argument::Kind::kInteger;
      argument.integer = integer(value);
    } else if (PyFloat_Check(value.ptr())) {
      argument.kind = Argument::Kind::kReal;
      argument.real = value.cast<double>();
    } else {
      require(value.is_none(), "expected a tensor, a number or None");
    }
    return argument;
  }

 private:
  static py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

  // Python's own calls, since pybind11's make a bound method and a tuple each time, and a kernel may take 50 tensors.
  static py::object checked(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
  static py::object get(py::handle value, py::handle name) {
    return checked(PyObject_GetAttr(value.ptr(), name.ptr()));
  }
  static py::object call(py::handle value, py::handle name) {
    return checked(PyObject_CallMethodNoArgs(value.ptr(), name.ptr()));
  }
  static Index integer(py::handle value) {
    const Index result = PyLong_AsLongLong(value.ptr());
    if (result == -1 && PyErr_Occurred()) throw py::error_already_set();
    return result;
  }

  Tensor read_tensor(py::handle value) const {
    require(get(value, on_device_).is(py::handle(Py_True)), "a tensor is on the wrong device");
    require(call(value, is_neg_).is(py::handle(Py_False)), "a tensor is a negated view; call resolve_neg() on it");
    Tensor tensor;
    const py::object dtype = get(value, dtype_);
    for (const auto& [object, known] : dtypes_)
      if (dtype.is(object)) tensor.dtype = known;
    require(bool(tensor), "a tensor has an unsupported dtype");
    const py::tuple sizes = get(value, shape_), strides = call(value, stride_);
    require(sizes.size() <= Tensor::kMaxRank && strides.size() == sizes.size(), "a tensor has too many dimensions");
    tensor.rank = int(sizes.size());
    for (int d = 0; d < tensor.rank; ++d) {
      tensor.sizes[d] = integer(PyTuple_GET_ITEM(sizes.ptr(), d));
      tensor.strides[d] = integer(PyTuple_GET_ITEM(strides.ptr(), d));
    }
    tensor.address = PyLong_AsVoidPtr(call(value, data_ptr_).ptr());
    require(tensor.address || !tensor.count(), "a tensor has no storage");
    return tensor;
  }

  py::handle tensor_type_, on_device_ = intern(SB_DEVICE_TEST), dtype_ = intern("dtype"), shape_ = intern("shape"),
                           stride_ = intern("stride"), data_ptr_ = intern("data_ptr"), is_neg_ = intern("is_neg");
  std::vector<std::pair<py::handle, DType>> dtypes_;
};

// A function that is told the name and the arguments of each kernel that this thread calls.
thread_local py::handle observer;

std::vector<Argument> read_arguments(const Reader& reader, const Kernel& kernel, const py::tuple& values) {
  require(values.size() == kernel.arity, "wrong number of arguments");
  std::vector<Argument> arguments;
  arguments.reserve(values.size());
  for (const py::handle value : values) arguments.push_back(reader.read(value));
  return arguments;
}

// Kernel calls whose arguments are read once. It keeps their tensors, whose memory must not be moved or resized.
struct Calls {
  std::vector<std::pair<Kernel, std::vector<Argument>>> calls;
  py::list kept;
};

}  // namespace
}  // namespace sb

PYBIND11_MODULE(SB_MODULE, module) {
  const auto* reader = new sb::Reader();
  module.def("observe", [](py::handle function) {
    sb::observer.dec_ref();
    sb::observer = function.is_none() ? py::handle() : function.inc_ref();
  });
  py::class_<sb::Calls>(module, "Calls", py::module_local())
      .def(py::init<>())
      .def("append",
           [reader](sb::Calls& self, const std::string& name, const py::args& values) {
             const auto& all = sb::kernels();
             const auto kernel = std::find_if(all.begin(), all.end(), [&](auto& k) { return k.name == name; });
             sb::require(kernel != all.end(), "there is no kernel of that name");
             self.calls.emplace_back(*kernel, sb::read_arguments(*reader, *kernel, values));
             self.kept.append(values);
           })
      .def("__call__", [](const sb::Calls& self) {
        const py::gil_scoped_release release;
        for (const auto& [kernel, arguments] : self.calls) kernel.call(arguments.data());
      });
  for (const sb::Kernel& kernel : sb::kernels())
    module.def(kernel.name, [kernel, reader](const py::args& values) {
      const std::vector<sb::Argument> arguments = sb::read_arguments(*reader, kernel, values);
      if (sb::observer) sb::observer(kernel.name, values);
      const py::gil_scoped_release release;
      return kernel.call(arguments.data());
    });
}
