#include "cpu/converter.h"

namespace sb {
namespace {

// Within 2e-4, which a result of 8 or 16 bits cannot show, in two thirds of the instructions.
template <Activation A, class T>
SB_INLINE Vec activate_for(Vec x) {
#ifdef __AVX512DQ__
  if constexpr (A == Activation::kSilu && !std::is_same_v<T, float>) {
    const Vec t = _mm512_maskz_max_ps(0xffff, splat(-100), x * -kLog2E), f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF);
    const Vec power =
        _mm512_maskz_scalef_ps(0xffff, ((0.0780245f * f + 0.2260672f) * f + 0.6958335f) * f + 0.9999252f, t);
    return x * Vec(_mm512_maskz_rcp14_ps(0xffff, power + 1.0f));
  }
#endif
  return activate<A>(x);
}

// The skip comes in floats, in rows as far apart as the sums'.
template <Activation A, class T>
__attribute__((noinline)) void convert_sums(const Converter& c, T* values, const float* sums, const float* skip,
                                            Index pitch, Range pixels, Range channels) {
  const Index step = c.out.pitch(), count = pixels.size();
  for_vectors(channels.size(), [&](Index i, Index lanes) SB_LAMBDA {
    const Index channel = channels.begin + i;
    const Vec bias = c.bias ? load(c.bias + channel, lanes) : Vec{};
    const Encoding codes = c.out.encoding(channel, lanes);
    const auto for_rows = [&](auto scaled) SB_LAMBDA {
      const auto each = [&](auto finish) SB_LAMBDA {
        T* to = values + pixels.begin * step + channel;
        for (Index at = i; at < count * pitch; at += pitch, to += step)
          encode(to, finish(scaled(load(sums + at)), at), lanes, codes);
      };
      if (!skip) each([&](Vec x, Index) SB_LAMBDA { return activate_for<A, T>(x); });
      else if (c.skip_first)
        each([&](Vec x, Index at) SB_LAMBDA { return activate_for<A, T>(x + load(skip + at, lanes)); });
      else each([&](Vec x, Index at) SB_LAMBDA { return activate_for<A, T>(x) + load(skip + at, lanes); });
    };
    if (!c.scale) return for_rows([&](Vec sum) SB_LAMBDA { return sum + bias; });
    const Vec scale = load(c.scale + channel, lanes);
    for_rows([&](Vec sum) SB_LAMBDA { return __builtin_convertvector(IntVec(sum), Vec) * scale + bias; });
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
  skip.channels(run).read(pixels, floats, pitch);
  with_skip(floats);
}

}  // namespace sb
