#include "cpu/reformat.h"

#include "cpu/parallel.h"

namespace sb {
namespace {

// `read` is contiguous in the source and `write` in the destination.
template <class From, class To>
void transpose_plane(const From* from, To* to, Axis read, Axis write) {
  constexpr Index kBand = 16 * kLanes;  // keeps the source rows of a band in cache between passes
  for (Index band = 0; band < write.size; band += kBand)
    for_vectors(read.size, [&](Index r, Index reads) SB_LAMBDA {
      for_vectors(std::min(kBand, write.size - band), [&](Index offset, Index writes) SB_LAMBDA {
        const Index w = band + offset;
        Vec rows[kLanes];
        SB_UNROLLED_FOR (Index i = 0; i < kLanes; ++i)
          rows[i] = i < writes ? load(from + (w + i) * write.from_step + r, reads) : Vec{};
        transpose(rows);
        SB_UNROLLED_FOR (Index i = 0; i < kLanes; ++i)
          if (i < reads) store_copy<From>(to + (r + i) * read.to_step + w, rows[i], writes);
      });
    });
}

// Vector V of the three that interleave three planes: its lanes from the first two planes, and then from the third.
template <int V>
constexpr int pick_first_planes(int i) {
  return (V * kLanes + i) % 3 % 2 * kLanes + (V * kLanes + i) / 3;
}
template <int V>
constexpr int pick_third_plane(int i) {
  return (V * kLanes + i) % 3 == 2 ? kLanes + (V * kLanes + i) / 3 : i;
}

// An RGB image's planes into dense pixels, of which a whole transpose would fill three lanes.
template <class From, class To>
void interleave_three(const From* from, To* to, Index count, Index plane_step) {
  for_vectors(count, [&](Index i, Index lanes) SB_LAMBDA {
    const Vec a = load(from + i, lanes), b = load(from + plane_step + i, lanes),
              c = load(from + 2 * plane_step + i, lanes);
    const Vec pixels[] = {shuffle<pick_third_plane<0>>(shuffle<pick_first_planes<0>>(a, b), c),
                          shuffle<pick_third_plane<1>>(shuffle<pick_first_planes<1>>(a, b), c),
                          shuffle<pick_third_plane<2>>(shuffle<pick_first_planes<2>>(a, b), c)};
    SB_UNROLLED_FOR (Index v = 0; v < 3; ++v)
      if (3 * lanes > v * kLanes)
        store_copy<From>(to + 3 * i + v * kLanes, pixels[v], std::min(kLanes, 3 * lanes - v * kLanes));
  });
}

template <class From, class To>
void copy_block(const From* from, To* to, Axis a, Axis b, Axis c) {
  // Make c the axis that is contiguous in the destination, and b the one that is contiguous in the source.
  if (a.size > 1 && a.to_step == 1) std::swap(a, c);
  else if (b.size > 1 && b.to_step == 1) std::swap(b, c);
  if (a.size > 1 && (a.from_step == 1 || b.size == 1)) std::swap(a, b);
  for (Index i = 0; i < a.size; ++i, from += a.from_step, to += a.to_step) {
    if (c.to_step == 1 && c.from_step == 1) {
      for (Index j = 0; j < b.size; ++j)
        for_vectors(c.size, [&](Index k, Index lanes) SB_LAMBDA {
          store_copy<From>(to + j * b.to_step + k, load(from + j * b.from_step + k, lanes), lanes);
        });
    } else if (c.size == 3 && c.to_step == 1 && b.to_step == 3 && b.from_step == 1) {
      interleave_three(from, to, b.size, c.from_step);
    } else if (c.to_step == 1 && b.from_step == 1 && b.size * c.size >= 2 * kLanes) {
      transpose_plane(from, to, b, c);
    } else {
      for (Index j = 0; j < b.size; ++j)
        for (Index k = 0; k < c.size; ++k)
          if constexpr (std::is_same_v<From, To>)
            to[j * b.to_step + k * c.to_step] = from[j * b.from_step + k * c.from_step];
          else put(to + j * b.to_step + k * c.to_step, to_float(from[j * b.from_step + k * c.from_step]));
    }
  }
}

}  // namespace

void reformat_block(const float* from, float* to, Axis a, Axis b, Axis c) { copy_block(from, to, a, b, c); }

void reformat_values(Values from, Values to, Axis a, Axis b, Axis c) {
  from.typed([&](const auto* source) { to.typed([&](auto* target) { copy_block(source, target, a, b, c); }); });
}

namespace {

// Copies a map into one of the same shape and another layout. Threads take runs of rows.
void SB_KERNEL(reformat, const Tensor& source, const Tensor& destination) {
  const StridedValues from(source), to(destination.required(), from);
  const bool flat = from.h_step == from.w * from.w_step && to.h_step == to.w * to.w_step;
  parallel_ranges(from.n * from.h, source.count() / 2, [&](Range rows) {
    for (Index row = rows.begin, count; row < rows.end; row += count) {
      const Index n = row / from.h, y = row % from.h;
      count = std::min(from.h - y, rows.end - row);
      reformat_values(from.at(n, 0, y, 0), to.at(n, 0, y, 0), {flat ? 1 : count, from.h_step, to.h_step},
                      {flat ? count * from.w : from.w, from.w_step, to.w_step}, {from.c, from.c_step, to.c_step});
    }
  });
}

}  // namespace
}  // namespace sb
