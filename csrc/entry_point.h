// How a C++ function becomes callable from Python, with every argument given by name.
//
//   struct Window {                                          class Window(NamedTuple):
//     SB_FIELDS(Index stride, padding);                          stride: int
//   };                                                           padding: int
//   void SB_KERNEL(pool, const Tensor& input,                native.pool(input=x, window=Window(2, 1))
//                  const Window& window) { ... }
//
// An argument or a field is a Tensor (which may be None), a number, a bool, an enum, a struct, or a std::vector of any
// of those. An argument may also be a std::optional. The names are read from the declarations' text, so no type there
// may hold a comma, and nothing has a default.
#pragma once

#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "binding.h"

// Declares a struct's data, which comes from a NamedTuple with the same names in any order.
#define SB_FIELDS(...)                                       \
  static constexpr const char* kDeclarations = #__VA_ARGS__; \
  __VA_ARGS__

// Stands for the name and the parameters in the definition of a function that returns nothing or an integer.
#define SB_KERNEL(function, ...)                                                                                  \
  function(__VA_ARGS__);                                                                                          \
  [[maybe_unused]] const bool function##_added = ::sb::binding::add<function>(#function, #__VA_ARGS__, function); \
  decltype(::sb::binding::result_of(function)) function(__VA_ARGS__)

namespace sb::binding {

struct Names;

// A Python object, and where it lies among a call's arguments. module.cpp defines the methods, which need the GIL.
struct Value {
  void* object;
  const Value* parent;  // null for an argument
  const char* name;     // an item has its list's
  Index index;          // -1 unless it is an item

  bool is_none() const;
  Tensor tensor() const;
  Index integer() const;
  double real() const;
  Index size() const;
  Value item(Index index) const;
  void fields(const Names& names, Value* out) const;
};

// The names that some declarations declare, in order. They last as long as the process.
const Names& names_in(const char* declarations);

constexpr size_t count_names(const char* declarations) {
  size_t count = 1;
  for (; *declarations; ++declarations) count += *declarations == ',' || *declarations == ';';
  return count;
}

template <class T, template <class...> class Template>
inline constexpr bool kIsA = false;
template <template <class...> class Template, class... Arguments>
inline constexpr bool kIsA<Template<Arguments...>, Template> = true;

template <class T>
T read(const Value& value);

// Initialises a field of whatever type.
struct Field {
  const Value& value;
  template <class T>
  operator T() const {
    return read<T>(value);
  }
};

template <class T, size_t... I>
T read_struct(const Value& value, std::index_sequence<I...>) {
  static const Names& names = names_in(T::kDeclarations);
  Value fields[sizeof...(I)];
  value.fields(names, fields);
  return T{Field{fields[I]}...};
}

template <class T>
T read(const Value& value) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return value.tensor();
  } else if constexpr (std::is_floating_point_v<T>) {
    return T(value.real());
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    return T(value.integer());
  } else if constexpr (kIsA<T, std::optional>) {
    return value.is_none() ? T() : T(read<typename T::value_type>(value));
  } else if constexpr (kIsA<T, std::vector>) {
    T items;
    items.reserve(value.size());
    for (Index i = 0; i < value.size(); ++i) items.push_back(read<typename T::value_type>(value.item(i)));
    return items;
  } else {
    return read_struct<T>(value, std::make_index_sequence<count_names(T::kDeclarations)>());
  }
}

// A kernel with its arguments read. Running it needs no GIL.
struct Call {
  virtual ~Call() = default;
  virtual Index run() const = 0;
};

template <auto Function, class Result, class... Arguments>
struct CallOf final : Call {
  const std::tuple<Arguments...> arguments;

  template <size_t... I>
  CallOf([[maybe_unused]] const Value* values, std::index_sequence<I...>) : arguments{read<Arguments>(values[I])...} {}
  static std::unique_ptr<Call> bind(const Value* values) {
    return std::make_unique<CallOf>(values, std::index_sequence_for<Arguments...>());
  }
  Index run() const override {
    if constexpr (std::is_void_v<Result>) return std::apply(Function, arguments), 0;
    else return Index(std::apply(Function, arguments));
  }
};

constexpr size_t kMaxParameters = 32;

struct Kernel {
  const char *name, *parameters;
  std::unique_ptr<Call> (*bind)(const Value* arguments);  // in the order of the parameters
};

std::vector<Kernel>& kernels();

template <auto Function, class Result, class... Parameters>
bool add(const char* name, const char* parameters, Result (*)(Parameters...)) {
  static_assert(sizeof...(Parameters) <= kMaxParameters, "group some of the parameters in a struct");
  kernels().push_back({name, parameters, CallOf<Function, Result, std::decay_t<Parameters>...>::bind});
  return true;
}

template <class Result, class... Parameters>
Result result_of(Result (*)(Parameters...));

}  // namespace sb::binding
