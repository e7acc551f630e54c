#include "cpu/sobel_stem/planar.h"

namespace sb::planar {
namespace {

template <Activation A>
void combine_into(const Matrix& matrix, const float* base, const Index* rows, Index length, float* out) {
  combine_tiles(matrix, base, rows, length, [=](Index o, Index i, const Tile& tile) SB_LAMBDA {
    SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v) store(out + o * kRow + i + v * kLanes, activate<A>(tile[v]));
  });
}

}  // namespace

void combine(const Matrix& matrix, const float* base, const Index* rows, Index length, float* out, bool activate) {
  (activate ? combine_into<Activation::kSilu> : combine_into<Activation::kNone>)(matrix, base, rows, length, out);
}

void correlate(const float* left, Index left_count, const float* base, const Index* rows, Index count, Index length,
               double* sums) {
  constexpr int kLeft = kRegisters / 8, kRight = 4;
  for (Index i = 0; i < left_count; i += kLeft)
    for (Index j = 0; j < count; j += kRight) {
      // Past the last row, a tile repeats that row and drops the result.
      const float *a[kLeft], *b[kRight];
      SB_UNROLLED_FOR (int r = 0; r < kLeft; ++r) a[r] = left + std::min(i + r, left_count - 1) * kRow;
      SB_UNROLLED_FOR (int r = 0; r < kRight; ++r) b[r] = base + rows[std::min(j + r, count - 1)];
      Vec products[kLeft * kRight / kLanes][kLanes] = {};
      Index x = 0;
      do {
        Vec right[kRight];
        SB_UNROLLED_FOR (int r = 0; r < kRight; ++r) right[r] = load(b[r] + x);
        SB_UNROLLED_FOR (int p = 0; p < kLeft * kRight; ++p)
          products[p / kLanes][p % kLanes] += load(a[p / kRight] + x) * right[p % kRight];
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

}  // namespace sb::planar
