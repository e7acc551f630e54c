// Copies between layouts.
#pragma once

#include "cpu/bfloat16.h"

namespace sb {

// Stores values that were loaded from a From. A copy keeps the subnormal numbers that rounding would take as zeros.
template <class From, class To>
SB_INLINE void store_copy(To* to, Vec value, Index lanes) {
  if constexpr (std::is_same_v<From, BFloat16> && std::is_same_v<To, BFloat16>)
    store_integers(&to->bits, Bits(value) >> 16, lanes);
  else store(to, value, lanes);
}

struct Axis {
  Index size, from_step, to_step;
};

// A pointer to fp32 or bf16 values, which moves by whole values.
struct Values {
  void* address;
  bool is_bfloat16;

  Values(const float* values) : address(const_cast<float*>(values)), is_bfloat16(false) {}
  Values(const BFloat16* values) : address(const_cast<BFloat16*>(values)), is_bfloat16(true) {}
  explicit operator bool() const { return address != nullptr; }

  // Calls body(the pointer in its own type).
  template <class Body>
  SB_INLINE auto typed(Body body) const {
    return is_bfloat16 ? body(static_cast<BFloat16*>(address)) : body(static_cast<float*>(address));
  }
  Values operator+(Index count) const {
    return typed([=](auto* values) { return Values(values + count); });
  }
};

// A four-dimensional tensor in fp32 or bf16 and any layout, or None.
struct StridedValues : Shape {
  Values data;
  Index n_step, c_step, h_step, w_step;

  template <class T>
  StridedValues(const Strided<T>& x)
      : Shape(x), data(x.data), n_step(x.n_step), c_step(x.c_step), h_step(x.h_step), w_step(x.w_step) {}
  StridedValues(const Tensor& x, Shape shape)
      : StridedValues(x.dtype == DType::kBFloat16 ? StridedValues(x.strided<BFloat16>(shape)) : x.strided(shape)) {}
  explicit StridedValues(const Tensor& x) : StridedValues(x, x.shape()) {}
  explicit operator bool() const { return bool(data); }
  Values at(Index image, Index channel, Index y, Index x) const {
    return data + (image * n_step + channel * c_step + y * h_step + x * w_step);
  }
};

// Copies a three-dimensional block on the calling thread. It is fast when each side has an axis of step 1.
void reformat_block(const float* from, float* to, Axis a, Axis b, Axis c = {1, 0, 0});
void reformat_values(Values from, Values to, Axis a, Axis b, Axis c = {1, 0, 0});

}  // namespace sb
