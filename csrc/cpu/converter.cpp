#include "cpu/converter.h"

namespace sb {
namespace {

// Rows that go through each stage together. One vector's chain of instructions is too long to overlap with the next's.
constexpr int kRows = 4;
using Rows = Vec[kRows];

constexpr int pick_row_by_row(int i) { return i % (kLanes / kRows) * kRows + i / (kLanes / kRows); }

// The first `count` rows, `step` apart; in 8 bits, of codes that are still to be rounded. Packing four rows' codes at
// once saturates them for nothing.
template <class T>
SB_INLINE void store_rows(T* to, Index step, Index count, const Rows& x, Index lanes) {
#if defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (sizeof(T) == 1)
    if (count == kRows && lanes == kLanes) {
      const auto code = [&](int r) SB_LAMBDA { return at_most(x[r], splat(255)); };
#ifdef __AVX512BW__
      const auto whole = [&](int r) SB_LAMBDA { return _mm512_maskz_cvtps_epi32(0xffff, code(r)); };
      const __m512i mixed =
          _mm512_packus_epi16(_mm512_packs_epi32(whole(0), whole(1)), _mm512_packs_epi32(whole(2), whole(3)));
#else
      const auto whole = [&](int r) SB_LAMBDA { return _mm256_cvtps_epi32(code(r)); };
      const __m256i mixed =
          _mm256_packus_epi16(_mm256_packs_epi32(whole(0), whole(1)), _mm256_packs_epi32(whole(2), whole(3)));
#endif
      const Vec bytes = shuffle<pick_row_by_row>(Vec(mixed), Vec(mixed));
      if (step == kLanes) return void(std::memcpy(to, &bytes, sizeof bytes));
      SB_UNROLLED_FOR (int r = 0; r < kRows; ++r)
        std::memcpy(to + r * step, reinterpret_cast<const char*>(&bytes) + r * kLanes, kLanes);
      return;
    }
#endif
  SB_UNROLLED_FOR (int r = 0; r < kRows; ++r)
    if (r < count) encode(to + r * step, x[r], lanes, {splat(1), splat(1), Vec{}});
}

// SiLU from t = −x·log₂e, as x = t·factor. The epilogue is a fifth of a small model's time, so the factor takes in the
// division by the result's step too.
SB_INLINE void silu_factors(const Rows& t, Vec step, Rows& factors) {
  const Vec unit = step * -kLog2E;
  rough_exp2s(t, factors);
  SB_UNROLLED_FOR (int r = 0; r < kRows; ++r) factors[r] = rough_inverse(factors[r] * unit + unit);
}

// The skip comes in floats, in rows as far apart as the sums'.
template <Activation A, class T>
__attribute__((noinline)) void convert_sums(const Converter& c, T* values, const float* sums, const float* skip,
                                            Index pitch, Range pixels, Range channels) {
  const Index step = c.out.pitch(), count = pixels.size();
  const bool is_integer = c.scale, skip_first = skip && c.skip_first, skip_last = skip && !c.skip_first;
  constexpr float kGain = kIsRough<A, T> ? -kLog2E : 1;
  for_vectors(channels.size(), [&](Index i, Index lanes) SB_LAMBDA {
    const Index channel = channels.begin + i;
    const Vec bias = c.bias ? load(c.bias + channel, lanes) * kGain : Vec{};
    const Vec scale = is_integer ? load(c.scale + channel, lanes) * kGain : splat(kGain);
    const Encoding codes = sizeof(T) == 1 ? c.out.encoding(channel, lanes) : Encoding{splat(1), splat(1), -Vec{}};
    const auto convert = [&](Index first, Index rows) SB_LAMBDA {
      const auto row = [&](const float* from, int r)
                           SB_LAMBDA { return load(from + (first + std::min<Index>(r, rows - 1)) * pitch + i); };
      Rows x;
      if (is_integer) {
        SB_UNROLLED_FOR (int r = 0; r < kRows; ++r)
          x[r] = __builtin_convertvector(IntVec(row(sums, r)), Vec) * scale + bias;
      } else {
        SB_UNROLLED_FOR (int r = 0; r < kRows; ++r) x[r] = row(sums, r) * scale + bias;
      }
      if (skip_first) {
        SB_UNROLLED_FOR (int r = 0; r < kRows; ++r) x[r] += row(skip, r) * kGain;
      }
      if constexpr (kIsRough<A, T>) {
        Rows factors;
        silu_factors(x, codes.step, factors);
        SB_UNROLLED_FOR (int r = 0; r < kRows; ++r) x[r] = x[r] * factors[r] + codes.zero;
      } else {
        SB_UNROLLED_FOR (int r = 0; r < kRows; ++r) x[r] = activate<A>(x[r]) * codes.inverse_step + codes.zero;
      }
      if (skip_last) {
        SB_UNROLLED_FOR (int r = 0; r < kRows; ++r) x[r] += row(skip, r) * codes.inverse_step;
      }
      store_rows(values + (pixels.begin + first) * step + channel, step, rows, x, lanes);
    };
    Index first = 0;
    for (; first + kRows <= count; first += kRows) convert(first, kRows);
    if (first < count) convert(first, count - first);
  });
}

}  // namespace

void Converter::operator()(const float* sums, Index pitch, Range pixels, Range run) const {
  const auto with_skip = [&](const float* floats) {
    with_activation(activation, [&](auto kind) SB_LAMBDA {
      out.with_values([&](auto* values)
                          SB_LAMBDA { convert_sums<kind()>(*this, values, sums, floats, pitch, pixels, run); });
    });
  };
  if (!skip) return with_skip(nullptr);
  const Scratch<> floats(pixels.size() * pitch);
  if (run.size() % kLanes) zero_floats(floats, pixels.size() * pitch);
  skip.channels(run).read(pixels, floats, pitch);
  with_skip(floats);
}

}  // namespace sb
