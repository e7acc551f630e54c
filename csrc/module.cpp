// Python's side of the entry points: matches a call's arguments by name, reads them, and runs the kernel without the
// GIL.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cctype>
#include <cstring>
#include <deque>
#include <string>

#include "entry_point.h"

#ifndef SB_DEVICE_TEST
#define SB_DEVICE_TEST "is_cpu"
#endif

namespace py = pybind11;

namespace sb::binding {

std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

// Python interns keywords and a NamedTuple's fields too, so equal names are nearly always one object.
struct Names {
  std::vector<PyObject*> interned;
  std::vector<std::string> texts;
};

const Names& names_in(const char* declarations) {
  static std::deque<Names> all;
  Names& names = all.emplace_back();
  for (const char* start = declarations; *start;) {
    const char *const end = start + std::strcspn(start, ",;"), *word = end;
    while (word > start && (std::isalnum(word[-1]) || word[-1] == '_')) --word;
    names.interned.push_back(PyUnicode_InternFromString(names.texts.emplace_back(word, end).c_str()));
    start = *end ? end + 1 : end;
  }
  return names;
}

namespace {

// Python objects needed on every call. They live as long as the process.
struct Constants {
  static py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

  py::handle on_device = intern(SB_DEVICE_TEST), dtype = intern("dtype"), shape = intern("shape"),
             stride = intern("stride"), data_ptr = intern("data_ptr"), is_neg = intern("is_neg"),
             fields = intern("_fields"), tensor_type;
  std::vector<std::pair<py::handle, DType>> dtypes;

  Constants() {
    const py::module_ torch = py::module_::import("torch");
    tensor_type = py::object(torch.attr("Tensor")).release();
    const std::pair<const char*, DType> names[] = {{"float32", DType::kFloat32},   {"float16", DType::kFloat16},
                                                   {"bfloat16", DType::kBFloat16}, {"float64", DType::kFloat64},
                                                   {"int64", DType::kInt64},       {"int32", DType::kInt32},
                                                   {"uint8", DType::kUInt8}};
    for (const auto& [name, known] : names) dtypes.emplace_back(py::object(torch.attr(name)).release(), known);
  }
};
const Constants* constants;

// Python's own calls, since pybind11's make a bound method and a tuple each time.
py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}
py::object get(py::handle value, py::handle name) { return checked(PyObject_GetAttr(value.ptr(), name.ptr())); }
py::object call(py::handle value, py::handle name) {
  return checked(PyObject_CallMethodNoArgs(value.ptr(), name.ptr()));
}
Index to_index(PyObject* value) {
  const Index result = PyLong_AsLongLong(value);
  if (result == -1 && PyErr_Occurred()) throw py::error_already_set();
  return result;
}

PyObject* object_of(const Value& value) { return static_cast<PyObject*>(value.object); }

// Such as "branches[1].norm.eps".
std::string path_of(const Value& value) {
  if (value.index >= 0) return path_of(*value.parent) + "[" + std::to_string(value.index) + "]";
  return value.parent ? path_of(*value.parent) + "." + value.name : value.name;
}

[[noreturn]] void refuse_type(const Value& value, const char* expected) {
  throw py::type_error(path_of(value) + " must be " + expected + ", not " + Py_TYPE(object_of(value))->tp_name);
}

// Puts `objects`, which `keys` names, in the order of `names`. They are the fields of `parent`, or else arguments.
void match(const Names& names, PyObject* keys, PyObject* const* objects, const Value* parent, Value* out) {
  const Index count = Index(names.interned.size()), given = PyTuple_GET_SIZE(keys);
  const auto refuse = [&](const char* fault, const std::string& name) {
    throw py::type_error(fault + path_of({nullptr, parent, name.c_str(), -1}));
  };
  for (Index i = 0; i < count; ++i) out[i] = {nullptr, parent, names.texts[i].c_str(), -1};
  for (Index k = 0; k < given; ++k) {
    PyObject* const key = PyTuple_GET_ITEM(keys, k);
    const auto first = names.interned.begin(), last = names.interned.end();
    auto found = std::find(first, last, key);
    if (found == last) found = std::find_if(first, last, [&](py::handle name) { return name.equal(py::handle(key)); });
    if (found == last) refuse("unknown argument ", py::str(key));
    out[found - first].object = objects[k];
  }
  for (Index i = 0; i < count; ++i)
    if (!out[i].object) refuse("missing argument ", names.texts[i]);
}

}  // namespace

bool Value::is_none() const { return object == Py_None; }

Tensor Value::tensor() const {
  Tensor tensor;
  tensor.name = name;
  if (is_none()) return tensor;
  const py::handle x = object_of(*this);
  if (!PyObject_TypeCheck(x.ptr(), reinterpret_cast<PyTypeObject*>(constants->tensor_type.ptr())))
    refuse_type(*this, "a tensor or None");
  const auto expect = [&](bool condition, const char* fault) {
    if (!condition) throw std::invalid_argument(path_of(*this) + " " + fault);
  };
  expect(get(x, constants->on_device).is(py::handle(Py_True)), "is on the wrong device");
  expect(call(x, constants->is_neg).is(py::handle(Py_False)), "is a negated view; call resolve_neg() on it");
  const py::object dtype = get(x, constants->dtype);
  for (const auto& [torch_dtype, known] : constants->dtypes)
    if (dtype.is(torch_dtype)) tensor.dtype = known;
  expect(bool(tensor), "has an unsupported dtype");
  const py::tuple sizes = get(x, constants->shape), strides = call(x, constants->stride);
  expect(sizes.size() <= Tensor::kMaxRank && strides.size() == sizes.size(), "has too many dimensions");
  tensor.rank = int(sizes.size());
  for (int d = 0; d < tensor.rank; ++d) {
    tensor.sizes[d] = to_index(PyTuple_GET_ITEM(sizes.ptr(), d));
    tensor.strides[d] = to_index(PyTuple_GET_ITEM(strides.ptr(), d));
  }
  tensor.address = PyLong_AsVoidPtr(call(x, constants->data_ptr).ptr());
  expect(tensor.address || !tensor.count(), "has no storage");
  return tensor;
}

Index Value::integer() const {
  PyObject* const x = object_of(*this);
  if (!PyIndex_Check(x) || PyObject_TypeCheck(x, reinterpret_cast<PyTypeObject*>(constants->tensor_type.ptr())))
    refuse_type(*this, "an integer");
  return to_index(x);
}

double Value::real() const {
  PyObject* const x = object_of(*this);
  if (PyFloat_Check(x)) return PyFloat_AS_DOUBLE(x);
  if (!PyIndex_Check(x)) refuse_type(*this, "a number");
  return double(integer());
}

Index Value::size() const {
  PyObject* const x = object_of(*this);
  if (!PyList_Check(x) && !PyTuple_Check(x)) refuse_type(*this, "a list");
  return PySequence_Fast_GET_SIZE(x);
}

Value Value::item(Index i) const { return {PySequence_Fast_GET_ITEM(object_of(*this), i), this, name, i}; }

void Value::fields(const Names& names, Value* out) const {
  PyObject* const x = object_of(*this);
  const py::object keys = PyTuple_Check(x) ? py::getattr(x, constants->fields, py::none()) : py::none();
  if (!PyTuple_Check(keys.ptr()) || PyTuple_GET_SIZE(keys.ptr()) != PyTuple_GET_SIZE(x))
    refuse_type(*this, "a NamedTuple");
  match(names, keys.ptr(), PySequence_Fast_ITEMS(x), this, out);
}

namespace {

struct EntryPoint {
  Kernel kernel;
  const Names& names;
  PyMethodDef method;

  std::unique_ptr<Call> bind(PyObject* keys, PyObject* const* objects) const {
    Value arguments[kMaxParameters];
    match(names, keys, objects, nullptr, arguments);
    return kernel.bind(arguments);
  }
};
std::deque<EntryPoint> entry_points;

// A function that is told the name and a dict of the arguments of each kernel that this thread calls.
thread_local py::handle observer;

// A vectorcall. `self` is the entry point's number.
PyObject* enter(PyObject* self, PyObject* const* objects, Py_ssize_t positional, PyObject* keywords) {
  const EntryPoint& entry = entry_points[PyLong_AsSize_t(self)];
  const auto raise = [&](PyObject* type, const std::exception& error) {
    return PyErr_Format(type, "%s: %s", entry.kernel.name, error.what());
  };
  try {
    if (positional) throw py::type_error("arguments must be given by name");
    const py::tuple keys = keywords ? py::reinterpret_borrow<py::tuple>(keywords) : py::tuple();
    const std::unique_ptr<Call> bound = entry.bind(keys.ptr(), objects);
    if (observer) {
      py::dict arguments;
      for (size_t i = 0; i < keys.size(); ++i) arguments[keys[i]] = py::handle(objects[i]);
      observer(entry.kernel.name, arguments);
    }
    const Index result = [&] {
      const py::gil_scoped_release release;
      return bound->run();
    }();
    return PyLong_FromLongLong(result);
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const py::type_error& error) {
    return raise(PyExc_TypeError, error);
  } catch (const std::logic_error& error) {
    return raise(PyExc_ValueError, error);
  } catch (const std::bad_alloc& error) {
    return raise(PyExc_MemoryError, error);
  } catch (const std::exception& error) {
    return raise(PyExc_RuntimeError, error);
  }
}

// Kernel calls whose arguments are read once. It keeps the arguments, whose lists must not change, and whose tensors'
// memory must not be moved or resized.
class Calls {
 public:
  void append(const std::string& name, const py::kwargs& arguments) {
    const auto entry = std::find_if(entry_points.begin(), entry_points.end(),
                                    [&](const EntryPoint& other) { return other.kernel.name == name; });
    require(entry != entry_points.end(), "there is no kernel of that name");
    const py::tuple keys(arguments.attr("keys")()), objects(arguments.attr("values")());
    calls_.push_back(entry->bind(keys.ptr(), PySequence_Fast_ITEMS(objects.ptr())));
    kept_.append(objects);
  }
  void run() const {
    const py::gil_scoped_release release;
    for (const auto& bound : calls_) bound->run();
  }

 private:
  std::vector<std::shared_ptr<Call>> calls_;
  py::list kept_;
};

// A hash of the objects' classes, and of the versions of the dicts among them. None from Python 3.13 on, which leaves
// the version of an object's dict as it is when an attribute is set.
py::object stamp([[maybe_unused]] const py::list& objects) {
#if PY_VERSION_HEX < 0x030D0000
  uint64_t total = 0;
  for (Index i = 0, count = Index(objects.size()); i < count; ++i) {
    __builtin_prefetch(PyList_GET_ITEM(objects.ptr(), std::min(i + 24, count - 1)));
    PyObject* const x = PyList_GET_ITEM(objects.ptr(), i);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    const uint64_t version = PyDict_Check(x) ? reinterpret_cast<PyDictObject*>(x)->ma_version_tag : 0;
#pragma GCC diagnostic pop
    total = (total * 0x100000001b3u + uint64_t(Py_TYPE(x))) * 0x100000001b3u + version;
  }
  return py::int_(total);
#else
  return py::none();
#endif
}

void fill(py::module_& module) {
  constants = new Constants();
  module.def("stamp", stamp);
  module.def("observe", [](py::handle function) {
    observer.dec_ref();
    observer = function.is_none() ? py::handle() : function.inc_ref();
  });
  py::class_<Calls>(module, "Calls", py::module_local())
      .def(py::init<>())
      .def("append", &Calls::append)
      .def("__call__", &Calls::run);
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter));
  for (const Kernel& kernel : kernels()) {
    const py::int_ number(entry_points.size());
    entry_points.push_back({kernel,
                            names_in(kernel.parameters),
                            {kernel.name, function, METH_FASTCALL | METH_KEYWORDS, kernel.parameters}});
    module.attr(kernel.name) = checked(PyCFunction_New(&entry_points.back().method, number.ptr()));
  }
}

}  // namespace
}  // namespace sb::binding

PYBIND11_MODULE(SB_MODULE, module) { sb::binding::fill(module); }
