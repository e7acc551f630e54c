// The curves behind SiLU and GELU to about 2e-4, which bf16 cannot show, in a third of the time. Only where
// kHasBFloat16.
#pragma once

#include <cmath>

#include "cpu/simd.h"

namespace sb {

// A curve that rises from 0 to 1, as 31 pieces that are each a parabola. A NaN gives 0 or 1.
class RoughStep {
 public:
  template <class Curve>
  RoughStep(double width, Curve curve) : limit_(float(kLast * width)), inverse_width_(float(1 / width)) {
    for (int piece = 1 - kLast; piece < kLast; ++piece) {
      const double middle = piece * width, reach = width * std::sqrt(3) / 4;  // Chebyshev's nodes
      const double below = curve(middle - reach), at = curve(middle), above = curve(middle + reach);
      const double slope = (above - below) / (2 * reach), bend = (above - 2 * at + below) / (2 * reach * reach);
      terms_[0][piece & 31] = float(at - (slope - bend * middle) * middle);
      terms_[1][piece & 31] = float(slope - 2 * bend * middle);
      terms_[2][piece & 31] = float(bend);
    }
    terms_[0][kLast] = 1;
  }

  SB_INLINE Vec operator()([[maybe_unused]] Vec x) const {
#ifdef __AVX512DQ__
    x = _mm512_range_ps(x, splat(limit_), 2);                      // the smaller magnitude, with the sign of x
    const auto piece = __m512i(x * inverse_width_ + 12582912.0f);  // 1.5·2²³: the low bits are the nearest integer
    const auto term = [&](int power) SB_LAMBDA {
      return Vec(_mm512_permutex2var_ps(load(terms_[power]), piece, load(terms_[power] + kLanes)));
    };
    return (term(2) * x + term(1)) * x + term(0);
#else
    __builtin_trap();
#endif
  }

 private:
  static constexpr int kLast = 15;
  alignas(64) float terms_[3][32] = {};  // of each power of x
  float limit_, inverse_width_;
};

inline double exact_normal_cdf(double x) { return std::erfc(-x / std::sqrt(2)) / 2; }

inline const RoughStep kRoughSigmoid(0.65, [](double x) { return 1 / (1 + std::exp(-x)); });
inline const RoughStep kRoughNormalCdf(0.3, exact_normal_cdf);
inline const RoughStep kRoughGeluDerivative(0.3, [](double x) {
  return exact_normal_cdf(x) + x * std::exp(-x * x / 2) * 0.3989422804;
});

}  // namespace sb
