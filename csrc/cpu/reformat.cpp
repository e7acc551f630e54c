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
          if (i < reads) store(to + (r + i) * read.to_step + w, rows[i], writes);
      });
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
          store(to + j * b.to_step + k, load(from + j * b.from_step + k, lanes), lanes);
        });
    } else if (c.to_step == 1 && b.from_step == 1 && b.size * c.size >= 2 * kLanes) {
      transpose_plane(from, to, b, c);
    } else {
      for (Index j = 0; j < b.size; ++j)
        for (Index k = 0; k < c.size; ++k)
          put(to + j * b.to_step + k * c.to_step, to_float(from[j * b.from_step + k * c.from_step]));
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
