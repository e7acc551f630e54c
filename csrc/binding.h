// What a kernel sees of its arguments, and how it makes itself callable from Python. A kernel gets a pointer only by
// stating the dtype, shape and layout that it is about to rely on.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

namespace sb {

using Index = int64_t;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

enum class DType { kAbsent, kFloat32, kFloat16, kBFloat16, kFloat64, kInt64, kInt32, kUInt8 };

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
inline constexpr DType kDType = DType::kAbsent;
template <>
inline constexpr DType kDType<float> = DType::kFloat32;
template <>
inline constexpr DType kDType<Half> = DType::kFloat16;
template <>
inline constexpr DType kDType<BFloat16> = DType::kBFloat16;
template <>
inline constexpr DType kDType<double> = DType::kFloat64;
template <>
inline constexpr DType kDType<int64_t> = DType::kInt64;
template <>
inline constexpr DType kDType<int32_t> = DType::kInt32;
template <>
inline constexpr DType kDType<uint8_t> = DType::kUInt8;

struct Shape {
  Index n, c, h, w;
  Index pixels() const { return n * h * w; }
};

// A channels-last map whose pixels lie `pitch` apart, so it may be a slice of a wider map's channels.
template <class T>
struct Image : Shape {
  T* data;
  Index pitch;
  explicit operator bool() const { return data != nullptr; }
  T* pixel(Index index) const { return data + index * pitch; }
  T* at(Index image, Index y, Index x) const { return pixel((image * h + y) * w + x); }
};

// A four-dimensional tensor in any layout.
template <class T>
struct Strided : Shape {
  T* data;
  Index n_step, c_step, h_step, w_step;
  explicit operator bool() const { return data != nullptr; }
  T* at(Index image, Index channel, Index y, Index x) const {
    return data + image * n_step + channel * c_step + y * h_step + x * w_step;
  }
};

// A tensor or None. The views of None are null; `required()` refuses it.
struct Tensor {
  static constexpr int kMaxRank = 6;
  void* address = nullptr;
  DType dtype = DType::kAbsent;
  int rank = 0;
  Index sizes[kMaxRank] = {}, strides[kMaxRank] = {};

  explicit operator bool() const { return dtype != DType::kAbsent; }

  const Tensor& required() const {
    require(bool(*this), "a required tensor is None");
    return *this;
  }

  Shape shape() const {
    require(rank == 4, "expected a tensor of 4 dimensions");
    return {sizes[0], sizes[1], sizes[2], sizes[3]};
  }

  Index count() const {
    Index total = bool(*this);
    for (int d = 0; d < rank; ++d) total *= sizes[d];
    return total;
  }

  template <class T = float>
  T* dense(Index expected) const {
    if (!*this) return nullptr;
    require(count() == expected, "a tensor has the wrong number of elements");
    Index step = 1;
    for (int d = rank - 1; d >= 0 && expected; step *= sizes[d--])
      require(sizes[d] == 1 || strides[d] == step, "expected a contiguous tensor");
    return typed<T>();
  }

  template <class T = float>
  Strided<T> strided(Shape expected) const {
    if (!*this) return {expected, nullptr, 0, 0, 0, 0};
    const Shape s = shape();
    require(s.n == expected.n && s.c == expected.c && s.h == expected.h && s.w == expected.w,
            "a tensor has the wrong shape");
    return {s, typed<T>(), strides[0], strides[1], strides[2], strides[3]};
  }

  template <class T = float>
  Image<T> image(Shape expected) const {
    const Strided<T> s = strided<T>(expected);
    if (!s || !count()) return {expected, s.data, s.c};
    const Index pitch = s.w > 1 ? s.w_step : s.h > 1 ? s.h_step : s.n > 1 ? s.n_step : s.c;
    require((s.c == 1 || s.c_step == 1) && pitch >= s.c && (s.h == 1 || s.h_step == s.w * pitch) &&
                (s.n == 1 || s.n_step == s.h * s.w * pitch),
            "expected a channels-last tensor");
    return {expected, s.data, pitch};
  }

  template <class T = float>
  Strided<T> strided() const {
    return strided<T>(shape());
  }
  template <class T = float>
  Image<T> image() const {
    return image<T>(shape());
  }

 private:
  template <class T>
  T* typed() const {
    require(dtype == kDType<T>, "a tensor has the wrong dtype");
    return static_cast<T*>(address);
  }
};

// One value from Python: a tensor, None, a number or a bool.
struct Argument {
  enum class Kind { kTensor, kInteger, kReal } kind = Kind::kTensor;
  Tensor tensor;
  Index integer = 0;
  double real = 0;

  template <class T>
  decltype(auto) as() const {
    if constexpr (std::is_same_v<T, Tensor>) {
      require(kind == Kind::kTensor, "expected a tensor or None");
      return (tensor);
    } else if constexpr (std::is_floating_point_v<T>) {
      require(kind != Kind::kTensor, "expected a number");
      return T(kind == Kind::kReal ? real : double(integer));
    } else {
      require(kind == Kind::kInteger, "expected an integer");
      return T(integer);
    }
  }
};

struct Kernel {
  const char* name;
  size_t arity;
  Index (*call)(const Argument*);
};

std::vector<Kernel>& kernels();

template <auto Function, class Result, class... Parameters, size_t... I>
Index call_kernel(Result (*)(Parameters...), [[maybe_unused]] const Argument* arguments, std::index_sequence<I...>) {
  if constexpr (std::is_void_v<Result>) return Function(arguments[I].template as<std::decay_t<Parameters>>()...), 0;
  else return Function(arguments[I].template as<std::decay_t<Parameters>>()...);
}

template <auto Function, class Result, class... Parameters>
bool add_kernel(const char* name, Result (*)(Parameters...)) {
  kernels().push_back({name, sizeof...(Parameters), [](const Argument* arguments) {
                         return call_kernel<Function>(Function, arguments, std::index_sequence_for<Parameters...>());
                       }});
  return true;
}

// Exposes a function of tensors, numbers and enums, which returns nothing or an integer, under its own name.
#define SB_KERNEL(function) \
  [[maybe_unused]] static const bool function##_added = ::sb::add_kernel<function>(#function, function)

}  // namespace sb
