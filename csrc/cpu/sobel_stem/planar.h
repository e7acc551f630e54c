// Products on short rows of pixels, one row for each channel. With few channels, vectors along the pixels keep every
// lane busy, which the channels-last microkernel of matmul.h cannot.
#pragma once

#include "cpu/activation.h"
#include "cpu/bfloat16.h"
#include "cpu/rough_steps.h"

namespace sb::planar {

// A register tile is kOutputs rows of kTile pixels.
constexpr int kVectors = 3, kOutputs = kRegisters / 4;
constexpr Index kTile = kVectors * kLanes;
// A row holds up to kChunk pixels, with room for a halo. Rows lie an odd number of cache lines apart.
constexpr Index kLine = 16, kChunk = 12 * kLine, kRow = kChunk + 3 * kLine;

using Tile = Vec[kVectors];
using TwoTiles = Vec[2 * kVectors];
// Where a vector of TwoTiles lies in two consecutive rows.
constexpr Index place(int vector) { return vector / kVectors * kRow + vector % kVectors * kLanes; }
// The floats that `count` rows take, with the spare ones that `combine` may write after them, from whichever
// of the rows it starts.
constexpr Index room_for(Index count) { return (count + kOutputs - 1) * kRow; }

// Calls body(std::bool_constant<rounds>).
template <class Body>
SB_INLINE void with_rounding(bool rounds, Body body) {
  if constexpr (kLanes == 16)
    if (rounds) return body(std::true_type());
  body(std::false_type());
}

template <bool Rounds>
SB_INLINE Vec add_products(Vec sums, Vec left, Vec right) {
  return Rounds ? add_pair_products(sums, left, right) : sums + left * right;
}

// SiLU in place. Values that are about to be rounded take the quicker one.
template <bool Rounds, int Count>
SB_INLINE void silu(Vec (&x)[Count]) {
  SB_UNROLLED_FOR (int i = 0; i < Count; ++i)
    x[i] = Rounds ? x[i] * kRoughSigmoid(x[i]) : activate<Activation::kSilu>(x[i]);
}

// Its derivative; `value` receives SiLU itself.
SB_INLINE Vec silu_derivative(bool rounds, Vec x, Vec& value) {
  if (!rounds) return derivative<Activation::kSilu>(x, value);
  const Vec gate = kRoughSigmoid(x);
  value = x * gate;
  return gate + value * (1.0f - gate);
}

// Starts fetching a line into the second-level cache.
SB_INLINE void prefetch(const void* line) {
  __builtin_prefetch(line, 0, 2);
  asm volatile("");  // or GCC deletes a loop that only prefetches
}

// The weights and biases of `outputs` linear combinations of `depth` rows, packed for `combine`.
//
// One that `rounds` multiplies in bf16, two rows at a step. It applies an output's factor after the sum, so that all
// the passes that share a filter round it alike.
struct Matrix {
  const Index outputs, depth;
  const bool rounds;
  const Index steps;
  const Scratch<> packed;  // for each kOutputs outputs: their biases, the weights of each step, and their factors

  // `affine(output)` gives a factor for that output's weights, and its bias.
  template <class Weight, class Affine>
  Matrix(Index outputs, Index depth, bool rounds, Weight weight, Affine affine)
      : outputs(outputs),
        depth(depth),
        rounds(rounds),
        steps(rounds ? ceil_div<Index>(depth, 2) : depth),
        packed(round_up(outputs, kOutputs) * (steps + 2), 0.0f) {
    for (Index o = 0; o < outputs; ++o) {
      float* const column = block(o - o % kOutputs) + o % kOutputs;
      const auto [scale, bias] = affine(o);
      column[0] = bias, column[(steps + 1) * kOutputs] = scale;
      for (Index k = 0; k < steps; ++k)
        column[(k + 1) * kOutputs] =
            rounds ? pairs_interleaved(splat(weight(o, 2 * k)), splat(2 * k + 1 < depth ? weight(o, 2 * k + 1) : 0))[0]
                   : weight(o, k) * scale;
    }
  }

  template <class Weight>
  Matrix(Index outputs, Index depth, bool rounds, Weight weight)
      : Matrix(outputs, depth, rounds, weight, [](Index) { return std::pair(1.0f, 0.0f); }) {}

  Index all_steps() const { return ceil_div<Index>(outputs, kOutputs) * steps; }
  float* block(Index first) const { return packed + first * (steps + 2); }
};

// One register tile, from a block of a matrix. row(k) is the operand of step k: floats, or words of two rows.
template <bool Rounds, class Row>
SB_INLINE void sum_steps(const float* block, Index steps, Row row, const float* base, const Index* ahead, float* to,
                         Index pitch) {
  const float* weights = block + kOutputs;
  Tile sums[kOutputs];
  SB_UNROLLED_FOR (int o = 0; o < kOutputs; ++o) {
    SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[o][v] = Rounds ? Vec{} : splat(block[o]);
  }
  Index k = 0;
  do {
    if (ahead) prefetch(base + ahead[k]);
    Tile values;
    SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v) values[v] = load(row(k) + v * kLanes);
    SB_UNROLLED_FOR (int o = 0; o < kOutputs; ++o) {
      const Vec weight = Vec(Bits{} + __builtin_bit_cast(uint32_t, weights[o]));
      SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[o][v] = add_products<Rounds>(sums[o][v], values[v], weight);
    }
    weights += kOutputs;
  } while (++k < steps);
  SB_UNROLLED_FOR (int o = 0; o < kOutputs; ++o) {
    SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v)
      store(to + o * pitch + v * kLanes, Rounds ? sums[o][v] * weights[o] + block[o] : sums[o][v]);
  }
}

// Inlined beside an activation, GCC spills the sums at every step.
template <Index Pitch, class Row>
__attribute__((noinline)) void sum_rounded_steps(const float* block, Index steps, Row row, const float* base,
                                                 const Index* ahead, float* __restrict to) {
  sum_steps<true>(block, steps, row, base, ahead, to, Pitch);
}

// Calls finish(output, tiles) with the combinations of one tile of pixels, two outputs at a time. The second may be
// past the last. `ahead` has matrix.all_steps() offsets from `base`, of a line to prefetch at each step.
template <bool Rounds, class Row, class Finish>
SB_INLINE void combine_tile(const Matrix& matrix, Row row, Finish finish, const float* base = nullptr,
                            const Index* ahead = nullptr) {
  const Index outputs = matrix.outputs, steps = matrix.steps;
  for (Index first = 0; first < outputs; first += kOutputs, ahead += ahead ? steps : 0) {
    const float* const block = matrix.block(first);
    alignas(64) float sums[kOutputs * kTile];
    if constexpr (Rounds) sum_rounded_steps<kTile>(block, steps, row, base, ahead, sums);
    else sum_steps<false>(block, steps, row, base, ahead, sums, kTile);
    SB_UNROLLED_FOR (int o = 0; o < kOutputs; o += 2)
      if (first + o < outputs) {
        TwoTiles tiles;
        SB_UNROLLED_FOR (int t = 0; t < 2 * kVectors; ++t) tiles[t] = load(sums + o * kTile + t * kLanes);
        finish(first + o, tiles);
      }
  }
}

// The same for a matrix that rounds, straight into consecutive rows that have `room_for` its outputs.
template <class Row>
SB_INLINE void store_rounded_tile(const Matrix& matrix, Row row, float* out) {
  for (Index first = 0; first < matrix.outputs; first += kOutputs)
    sum_rounded_steps<kRow>(matrix.block(first), matrix.steps, row, nullptr, nullptr, out + first * kRow);
}

// Calls body(pixel, row) for each tile of the rows of floats that start at base + rows[k], with row(k) as the matrix
// needs it. `length` is a multiple of kTile.
template <bool Rounds, class Body>
SB_INLINE void for_tiles(const Matrix& matrix, const float* base, const Index* rows, Index length, Body body) {
  const Scratch<> memory(Rounds ? matrix.steps * kTile : 0);
  float* const words = memory;
  const Index depth = matrix.depth;
  for (Index i = 0; i < length; i += kTile) {
    for (Index k = 0; Rounds && k < depth; k += 2) {
      // An odd last row is paired with itself, and a weight of 0.
      const float *const first = base + i + rows[k], *const second = base + i + rows[std::min(k + 1, depth - 1)];
      SB_UNROLLED_FOR (Index x = 0; x < kTile; x += kLanes)
        store(words + k / 2 * kTile + x, pairs_interleaved(load(first + x), load(second + x)));
    }
    body(i, [=](Index k) SB_LAMBDA { return Rounds ? words + k * kTile : base + i + rows[k]; });
  }
}

// Calls finish(output, pixel, tiles) with each two combinations of those rows.
template <bool Rounds, class Finish>
SB_INLINE void combine_tiles(const Matrix& matrix, const float* base, const Index* rows, Index length, Finish finish) {
  for_tiles<Rounds>(matrix, base, rows, length, [&](Index i, auto row) SB_LAMBDA {
    combine_tile<Rounds>(matrix, row, [&](Index o, TwoTiles& tiles) SB_LAMBDA { finish(o, i, tiles); });
  });
}

// Stores two outputs' tiles in consecutive rows.
SB_INLINE void store_tiles(float* to, const TwoTiles& tiles) {
  SB_UNROLLED_FOR (int t = 0; t < 2 * kVectors; ++t) store(to + place(t), tiles[t]);
}

// The same into consecutive rows that have `room_for` them, through SiLU if `activate`.
void combine(const Matrix& matrix, const float* base, const Index* rows, Index length, float* out,
             bool activate = false);

// sums[i][j] += the dot product of row i of `left`, whose rows are consecutive, and the row at base + rows[j].
// If it `rounds`, it multiplies in bf16.
void correlate(const float* left, Index left_count, const float* base, const Index* rows, Index count, Index length,
               bool rounds, double* sums);

// Zero where the mask is zero, even if the value is not finite.
SB_INLINE Vec keep(Vec value, const int32_t* mask) {
  IntVec bits;
  std::memcpy(&bits, mask, sizeof(bits));
  return Vec(IntVec(value) & bits);
}

}  // namespace sb::planar
