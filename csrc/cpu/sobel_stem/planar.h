// Products on short rows of pixels, one row for each channel. With few channels, vectors along the pixels keep every
// lane busy, which the channels-last microkernel of matmul.h cannot.
#pragma once

#include "cpu/activation.h"
#include "cpu/parallel.h"

namespace sb::planar {

// A register tile is kOutputs rows of kTile pixels.
constexpr int kVectors = 3, kOutputs = kRegisters / 4;
constexpr Index kTile = kVectors * kLanes;
// A row holds up to kChunk pixels, with room for a halo. Rows lie an odd number of cache lines apart.
constexpr Index kLine = 16, kChunk = 12 * kLine, kRow = kChunk + 3 * kLine;

using Tile = Vec[kVectors];

// Starts fetching a line into the second-level cache.
SB_INLINE void prefetch(const float* line) {
  __builtin_prefetch(line, 0, 2);
  asm volatile("");  // or GCC deletes a loop that only prefetches
}

// The weights and biases of `outputs` linear combinations of `depth` rows, packed for `combine`.
struct Matrix {
  const Index outputs, depth;
  const Scratch<> packed;

  // `affine(output)` gives a factor for that output's weights, and its bias.
  template <class Weight, class Affine>
  Matrix(Index outputs, Index depth, Weight weight, Affine affine)
      : outputs(outputs), depth(depth), packed(round_up(outputs, kOutputs) * (depth + 1), 0.0f) {
    for (Index o = 0; o < outputs; ++o) {
      float* const column = block(o - o % kOutputs) + o % kOutputs;
      const auto [scale, bias] = affine(o);
      column[0] = bias;
      for (Index k = 0; k < depth; ++k) column[(k + 1) * kOutputs] = weight(o, k) * scale;
    }
  }

  template <class Weight>
  Matrix(Index outputs, Index depth, Weight weight)
      : Matrix(outputs, depth, weight, [](Index) { return std::pair(1.0f, 0.0f); }) {}

  // `other` with the weights of each run of `run` rows multiplied by that run's factor.
  Matrix(const Matrix& other, const float* factors, Index run)
      : outputs(other.outputs), depth(other.depth), packed(round_up(outputs, kOutputs) * (depth + 1)) {
    for (Index first = 0; first < outputs; first += kOutputs) {
      const float* from = other.block(first) + kOutputs;
      float* to = std::copy_n(other.block(first), kOutputs, block(first));
      for (Index k = 0; k < depth / run; ++k)
        for (Index i = 0; i < run * kOutputs; ++i) *to++ = *from++ * factors[k];
    }
  }

  Index steps() const { return ceil_div<Index>(outputs, kOutputs) * depth; }
  float* block(Index first) const { return packed + first * (depth + 1); }
};

// Calls finish(output, pixel, tile) with each combination of the rows that start at base + rows[k].
// `length` is a multiple of kTile. `ahead` has matrix.steps() more offsets, of a line to prefetch at each step.
template <class Finish>
SB_INLINE void combine_tiles(const Matrix& matrix, const float* base, const Index* rows, Index length, Finish finish,
                             const Index* ahead = nullptr) {
  const Index outputs = matrix.outputs, depth = matrix.depth;
  for (Index i = 0; i < length; i += kTile)
    for (Index first = 0; first < outputs; first += kOutputs) {
      const float* weights = matrix.block(first);
      Tile sums[kOutputs];
      SB_UNROLLED_FOR (int o = 0; o < kOutputs; ++o) {
        SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[o][v] = splat(weights[o]);
      }
      Index k = 0;
      do {
        weights += kOutputs;
        if (ahead) prefetch(base + i + ahead[first / kOutputs * depth + k]);
        Tile values;
        SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v) values[v] = load(base + i + rows[k] + v * kLanes);
        SB_UNROLLED_FOR (int o = 0; o < kOutputs; ++o) {
          SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[o][v] += values[v] * weights[o];
        }
      } while (++k < depth);
      SB_UNROLLED_FOR (int o = 0; o < kOutputs; ++o)
        if (first + o < outputs) finish(first + o, i, sums[o]);
    }
}

// The same into consecutive rows, through SiLU if `activate`.
void combine(const Matrix& matrix, const float* base, const Index* rows, Index length, float* out,
             bool activate = false);

// sums[i][j] += the dot product of row i of `left`, whose rows are consecutive, and the row at base + rows[j].
void correlate(const float* left, Index left_count, const float* base, const Index* rows, Index count, Index length,
               double* sums);

// Zero where the mask is zero, even if the value is not finite.
SB_INLINE Vec keep(Vec value, const int32_t* mask) {
  IntVec bits;
  std::memcpy(&bits, mask, sizeof(bits));
  return Vec(IntVec(value) & bits);
}

}  // namespace sb::planar
