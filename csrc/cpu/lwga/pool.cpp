// Moves values between a map and the places of its 2×2 windows' maxima, which are found again on each call.
// Channels-last, all in fp32 or all in bf16; threads take rows of windows.
#include "cpu/bfloat16.h"

namespace sb {
namespace {

Shape pooled(Shape x) {
  require(x.h > 0 && x.w > 0, "the map is empty");
  return {x.n, x.c, std::max<Index>(1, x.h / 2), std::max<Index>(1, x.w / 2)};
}

// A window's four pixels. Along a side of 1, the second repeats the first.
struct Corners {
  Index pixel[4];

  // Which corner holds the maximum: the first NaN, or else the first of the greatest.
  template <class T>
  SB_INLINE IntVec winner(const Image<T> x, Index c, Index lanes) const {
    Vec best = load(x.pixel(pixel[0]) + c, lanes);
    IntVec corner{};
    SB_UNROLLED_FOR (int k = 1; k < 4; ++k) {
      const Vec value = load(x.pixel(pixel[k]) + c, lanes);
      const IntVec wins = ~(value <= best) & (best == best);
      best = wins ? value : best, corner = wins ? k : corner;
    }
    return corner;
  }
};

// Calls body(window, corners, c, lanes) on every vector of every window.
template <class Body>
void for_windows(const Shape x, Body body) {
  const Shape small = pooled(x);
  const Index right = x.w > 1, down = x.h > 1 ? x.w : 0;
  parallel_ranges(small.n * small.h, x.pixels() * ceil_div(x.c, kLanes) * 6, [&](Range rows) {
    const Body local = body;
    for (Index row = rows.begin; row < rows.end; ++row)
      for (Index j = 0, first = (row / small.h * x.h + row % small.h * 2) * x.w; j < small.w; ++j, first += 2) {
        const Corners corners{{first, first + right, first + down, first + down + right}};
        for_vectors(x.c, [&](Index c, Index lanes) SB_LAMBDA { local(row * small.w + j, corners, c, lanes); });
      }
  });
}

void SB_KERNEL(read_at_maxima, const Tensor& input, const Tensor& source, const Tensor& result) {
  with_type_of(input, [&](auto type) {
    using T = decltype(type);
    const Image<T> x = input.image<T>(), from = source.required().image<T>(x),
                   out = result.required().image<T>(pooled(x));
    for_windows(x, [=](Index window, const Corners& corners, Index c, Index lanes) SB_LAMBDA {
      const IntVec winner = corners.winner(x, c, lanes);
      Vec value{};
      SB_UNROLLED_FOR (int k = 0; k < 4; ++k)
        value = winner == k ? load(from.pixel(corners.pixel[k]) + c, lanes) : value;
      store(out.pixel(window) + c, value, lanes);
    });
  });
}

// The result is the input if `onto_input`, and zeros otherwise, plus the values at the maxima.
void SB_KERNEL(add_at_maxima, const Tensor& input, const Tensor& values, bool onto_input, const Tensor& result) {
  with_type_of(input, [&](auto type) {
    using T = decltype(type);
    const Image<T> x = input.image<T>(), from = values.required().image<T>(pooled(x)),
                   out = result.required().image<T>(x);
    for_windows(x, [=](Index window, const Corners& corners, Index c, Index lanes) SB_LAMBDA {
      const IntVec winner = corners.winner(x, c, lanes);
      const Vec value = load(from.pixel(window) + c, lanes);
      SB_UNROLLED_FOR (int k = 3; k >= 0; --k) {  // a repeated corner never wins, so it must be written first
        const Vec base = onto_input ? load(x.pixel(corners.pixel[k]) + c, lanes) : Vec{};
        store(out.pixel(corners.pixel[k]) + c, winner == k ? base + value : base, lanes);
      }
    });
    if (x.h <= 2 * from.h && x.w <= 2 * from.w) return;
    for (Index row = 0; row < x.n * x.h; ++row)  // an odd last row or column lies in no window
      for (Index column = row % x.h < 2 * from.h ? 2 * from.w : 0; column < x.w; ++column) {
        const Index pixel = row * x.w + column;
        if (onto_input) std::copy_n(x.pixel(pixel), x.c, out.pixel(pixel));
        else std::fill_n(out.pixel(pixel), x.c, T{});
      }
  });
}

}  // namespace
}  // namespace sb
