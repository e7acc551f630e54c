// The activations and their derivatives on vectors, to about 2e-7.
#pragma once

#include "cpu/simd.h"

namespace sb {

// In the order of ACTIVATIONS in steelblocks/ops/activation.py.
enum class Activation { kNone, kSilu, kGelu, kSigmoid, kRelu, kRelu6, kHardswish };

// 2^x. It overflows to infinity, but stops at 2^-100: subnormal numbers are slow.
SB_INLINE Vec exp2(Vec x) {
#ifdef __AVX512DQ__
  x = _mm512_maskz_max_ps(0xffff, splat(-100), x);  // GCC 12 warns of the unmasked forms
  const Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT);
#else
  x = at_most(at_least(x, splat(-100)), splat(128));
  const Vec shifted = x + 12582912.0f;  // 1.5·2²³: the sum's low bits are x rounded to an integer
  const Vec f = x - (shifted - 12582912.0f);
#endif
  const Vec p =
      ((((1.326472720e-3f * f + 9.671512640e-3f) * f + 5.550733744e-2f) * f + 2.402224208e-1f) * f + 6.931469776e-1f) *
          f +
      1.0f;
#ifdef __AVX512DQ__
  return _mm512_maskz_scalef_ps(0xffff, p, x - f);
#else
  return p * Vec((Bits(shifted) << 23) + 0x3f800000u);
#endif
}

constexpr float kLog2E = 1.44269504089f;

SB_INLINE Vec exp(Vec x) { return exp2(x * kLog2E); }
SB_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp2(x * -kLog2E)); }

// 2^t, to within 1e-4. Each stage is done for all the vectors before the next: one
// vector's chain of instructions is too long for the processor to overlap with enough of those that follow.
template <int N>
SB_INLINE void rough_exp2s(const Vec (&t)[N], Vec (&e)[N]) {
  Vec f[N];
#ifdef __AVX512DQ__
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) f[i] = _mm512_reduce_ps(t[i], _MM_FROUND_TO_NEG_INF);
#else
  Vec shifted[N];  // by 1.5·2²³, which leaves the whole part in the low bits
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) f[i] = at_most(at_least(t[i], splat(-100)), splat(128.5f));
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) shifted[i] = (f[i] - 0.5f) + 12582912.0f;
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) f[i] -= shifted[i] - 12582912.0f;
#endif
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) e[i] = 0.0780245f * f[i] + 0.2260672f;
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) e[i] = e[i] * f[i] + 0.6958335f;
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) e[i] = e[i] * f[i] + 0.9999252f;
#ifdef __AVX512DQ__
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) e[i] = _mm512_maskz_scalef_ps(0xffff, e[i], t[i]);
#else
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) e[i] *= Vec((Bits(shifted[i]) << 23) + 0x3f800000u);
#endif
}

SB_INLINE Vec rough_inverse(Vec x) {
#ifdef __AVX512DQ__
  return _mm512_maskz_rcp14_ps(0xffff, x);
#else
  return 1.0f / x;
#endif
}

// Within 2e-4, which a result of 8 or 16 bits cannot show, in half the instructions.
template <int N>
SB_INLINE void rough_sigmoids(const Vec (&x)[N], Vec (&s)[N]) {
  Vec t[N];
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) t[i] = x[i] * -kLog2E;
  rough_exp2s(t, s);
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) s[i] = rough_inverse(s[i] + 1.0f);
}

// The standard normal distribution at x, and exp(-x²/2). The tail is Abramowitz and Stegun's formula 7.1.26.
SB_INLINE Vec normal_cdf(Vec x, Vec& bell) {
  bell = exp2(x * x * (-0.5f * kLog2E));
  const Vec t = 1.0f / (1.0f + 0.2316418883f * abs(x));
  const Vec tail =
      ((((0.5307027145f * t - 0.7265760135f) * t + 0.7107068705f) * t - 0.142248368f) * t + 0.127414796f) * t * bell;
  return x < 0.0f ? tail : 1.0f - tail;
}

template <Activation A>
SB_INLINE Vec activate(Vec x) {
  [[maybe_unused]] Vec bell;
  if constexpr (A == Activation::kSilu) return x / (1.0f + exp2(x * -kLog2E));
  else if constexpr (A == Activation::kGelu) return x * normal_cdf(x, bell);
  else if constexpr (A == Activation::kSigmoid) return sigmoid(x);
  else if constexpr (A == Activation::kRelu) return at_least(x, Vec{});
  else if constexpr (A == Activation::kRelu6) return at_most(at_least(x, Vec{}), splat(6));
  else if constexpr (A == Activation::kHardswish) return x * activate<Activation::kRelu6>(x + 3.0f) * (1.0f / 6);
  else return x;
}

// The derivative at x; `value` receives the activation itself.
template <Activation A>
SB_INLINE Vec derivative(Vec x, Vec& value) {
  if constexpr (A == Activation::kSilu) {
    const Vec s = sigmoid(x);
    value = x * s;
    return s + value * (1.0f - s);
  } else if constexpr (A == Activation::kGelu) {
    Vec bell;
    const Vec cdf = normal_cdf(x, bell);
    value = x * cdf;
    return cdf + x * bell * 0.3989422804f;
  } else if constexpr (A == Activation::kSigmoid) {
    value = sigmoid(x);
    return value * (1.0f - value);
  } else {
    value = activate<A>(x);
    if constexpr (A == Activation::kRelu) return x <= 0.0f ? Vec{} : splat(1);
    else if constexpr (A == Activation::kRelu6) return ((x <= 0.0f) | (x >= 6.0f)) ? Vec{} : splat(1);
    else if constexpr (A == Activation::kHardswish) return x <= -3.0f ? Vec{} : x < 3.0f ? x / 3.0f + 0.5f : splat(1);
    else return splat(1);
  }
}

template <Activation A>
SB_INLINE Vec derivative(Vec x) {
  Vec value;
  return derivative<A>(x, value);
}

template <Activation A, class T>
constexpr bool kIsRough = A == Activation::kSilu && !std::is_same_v<T, float>;

// In place, for results that are stored as a T.
template <Activation A, class T, int N>
SB_INLINE void activate_each(Vec (&x)[N]) {
  [[maybe_unused]] Vec s[N];
  if constexpr (kIsRough<A, T>) rough_sigmoids(x, s);
  SB_UNROLLED_FOR (int i = 0; i < N; ++i) x[i] = kIsRough<A, T> ? x[i] * s[i] : activate<A>(x[i]);
}

template <Activation A, class T, int N>
SB_INLINE void differentiate_each(Vec (&x)[N]) {
  [[maybe_unused]] Vec s[N];
  if constexpr (kIsRough<A, T>) rough_sigmoids(x, s);
  SB_UNROLLED_FOR (int i = 0; i < N; ++i)
    x[i] = kIsRough<A, T> ? s[i] + s[i] * (x[i] - x[i] * s[i]) : derivative<A>(x[i]);
}

// Calls body(std::integral_constant<Activation, activation>).
template <class Body>
SB_INLINE void with_activation(Activation activation, Body body) {
  with_constant<int(Activation::kHardswish) + 1>(Index(activation) + 1, [&](auto number) SB_LAMBDA {
    body(std::integral_constant<Activation, Activation(number() - 1)>());
  });
}

}  // namespace sb
