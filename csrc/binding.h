// What a kernel sees of a tensor. It gets a pointer only by stating the dtype, shape and layout that it is about to
// rely on.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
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
  const char* name = "a tensor";  // of the argument or the field, for errors
  void* address = nullptr;
  DType dtype = DType::kAbsent;
  int rank = 0;
  Index sizes[kMaxRank] = {}, strides[kMaxRank] = {};

  explicit operator bool() const { return dtype != DType::kAbsent; }

  const Tensor& required() const {
    expect(bool(*this), "is None");
    return *this;
  }

  Shape shape() const {
    expect(rank == 4, "must have 4 dimensions");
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
    expect(count() == expected, "has the wrong number of elements");
    Index step = 1;
    for (int d = rank - 1; d >= 0 && expected; step *= sizes[d--])
      expect(sizes[d] == 1 || strides[d] == step, "must be contiguous");
    return typed<T>();
  }

  template <class T = float>
  Strided<T> strided(Shape expected) const {
    if (!*this) return {expected, nullptr, 0, 0, 0, 0};
    const Shape s = shape();
    expect(s.n == expected.n && s.c == expected.c && s.h == expected.h && s.w == expected.w, "has the wrong shape");
    return {s, typed<T>(), strides[0], strides[1], strides[2], strides[3]};
  }

  template <class T = float>
  Image<T> image(Shape expected) const {
    const Strided<T> s = strided<T>(expected);
    if (!s || !count()) return {expected, s.data, s.c};
    const Index pitch = s.w > 1 ? s.w_step : s.h > 1 ? s.h_step : s.n > 1 ? s.n_step : s.c;
    expect((s.c == 1 || s.c_step == 1) && pitch >= s.c && (s.h == 1 || s.h_step == s.w * pitch) &&
               (s.n == 1 || s.n_step == s.h * s.w * pitch),
           "must be channels-last");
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
  void expect(bool condition, const char* fault) const {
    if (!condition) refuse(fault);
  }
  [[noreturn]] __attribute__((noinline, cold)) void refuse(const char* fault) const {
    throw std::invalid_argument(std::string(name) + " " + fault);
  }

  template <class T>
  T* typed() const {
    expect(dtype == kDType<T>, "has the wrong dtype");
    return static_cast<T*>(address);
  }
};

}  // namespace sb
