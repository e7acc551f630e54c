#include "cpu/sobel_stem/planar.h"

namespace sb::planar {
namespace {

template <bool Rounds, bool Activates>
void combine_into(const Matrix& matrix, const float* base, const Index* rows, Index length, float* out) {
  if constexpr (Rounds && !Activates)
    return for_tiles<true>(matrix, base, rows, length,
                           [&](Index i, auto row) SB_LAMBDA { store_rounded_tile(matrix, row, out + i); });
  combine_tiles<Rounds>(matrix, base, rows, length, [=](Index o, Index i, TwoTiles& tiles) SB_LAMBDA {
    if (Activates) silu<Rounds>(tiles);
    store_tiles(out + o * kRow + i, tiles);
  });
}

// As `correlate`, on rows of `length` words.
template <bool Rounds, class Left, class Right>
void add_dot_products(Left left, Index left_count, Right right_row, Index count, Index length, double* sums) {
  constexpr int kLeft = kRegisters / 8, kRight = 4;
  for (Index i = 0; i < left_count; i += kLeft)
    for (Index j = 0; j < count; j += kRight) {
      // Past the last row, a tile repeats that row and drops the result.
      const float *a[kLeft], *b[kRight];
      SB_UNROLLED_FOR (int r = 0; r < kLeft; ++r) a[r] = left(std::min(i + r, left_count - 1));
      SB_UNROLLED_FOR (int r = 0; r < kRight; ++r) b[r] = right_row(std::min(j + r, count - 1));
      Vec products[kLeft * kRight / kLanes][kLanes] = {};
      Index x = 0;
      do {
        Vec right[kRight];
        SB_UNROLLED_FOR (int r = 0; r < kRight; ++r) right[r] = load(b[r] + x);
        SB_UNROLLED_FOR (int p = 0; p < kLeft * kRight; ++p) {
          Vec& sum = products[p / kLanes][p % kLanes];
          sum = add_products<Rounds>(sum, load(a[p / kRight] + x), right[p % kRight]);
        }
      } while ((x += kLanes) < length);
      float totals[kLeft * kRight];
      SB_UNROLLED_FOR (int p = 0; p < kLeft * kRight; p += kLanes) store(totals + p, sum_each(products[p / kLanes]));
      for (Index r = 0; r < std::min<Index>(kLeft, left_count - i); ++r) {
        double* const to = sums + (i + r) * count + j;
        if (j + kRight <= count)
          for (int c = 0; c < kRight; ++c) to[c] += totals[r * kRight + c];
        else
          for (Index c = 0; c < count - j; ++c) to[c] += totals[r * kRight + c];
      }
    }
}

}  // namespace

void combine(const Matrix& matrix, const float* base, const Index* rows, Index length, float* out, bool activate) {
  with_rounding(matrix.rounds, [&](auto rounds) {
    (activate ? combine_into<rounds(), true> : combine_into<rounds(), false>)(matrix, base, rows, length, out);
  });
}

void correlate(const float* left, Index left_count, const float* base, const Index* rows, Index count, Index length,
               bool rounds, double* sums) {
  const auto left_row = [=](Index i) { return left + i * kRow; };
  const auto right_row = [=](Index j) { return base + rows[j]; };
  if (!rounds) return add_dot_products<false>(left_row, left_count, right_row, count, length, sums);
  const Index pitch = padded(length / 2);
  const Scratch<> words((left_count + count) * pitch);
  float *const first = words, *const second = first + left_count * pitch;
  pair_columns(left, kRow, left_count, length, first, pitch);
  for (Index j = 0; j < count; ++j) pair_columns(right_row(j), 0, 1, length, second + j * pitch, 0);
  add_dot_products<true>([=](Index i) { return first + i * pitch; }, left_count,
                         [=](Index j) { return second + j * pitch; }, count, pitch, sums);
}

}  // namespace sb::planar
