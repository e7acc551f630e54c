// The Sobel stem's gradients. Each pass works the forward pass out again, chunk by chunk, from the image.
#include "cpu/sobel_stem/sobel_stem.h"

namespace sb::stem {
namespace {

// The taps of the stride-2 filter that read each phase: phase p has kTaps[kFirstTap[p]] to kTaps[kFirstTap[p + 1] - 1].
constexpr int kTaps[9] = {4, 3, 5, 1, 7, 0, 2, 6, 8}, kFirstTap[kPhases + 1] = {0, 1, 3, 5, 9};

// The result's gradient, and the stride-2 convolution that carries it back to the gated features.
struct Reduction {
  const Stem& stem;
  const StridedValues grad;
  const Scratch<Index> rows,
      paired_rows;  // for each of kTaps and each channel or pair, in a window that `read` has filled
  const Matrix transposed[kPhases];

  Reduction(const Stem& stem, const Tensor& grad_output)
      : stem(stem),
        grad(grad_output.required(), stem.result_shape()),
        rows(9 * stem.channels),
        paired_rows(9 * stem.channels / 2),
        transposed{of_phase(0), of_phase(1), of_phase(2), of_phase(3)} {
    for (Index k = 0; k < 9 * stem.channels; ++k) {
      const int tap = kTaps[k / stem.channels];
      const Index row = (tap / 3 == 0) * stem.channels + k % stem.channels, shift = tap % 3 == 0;
      rows[k] = row * kRow + shift, paired_rows[k / 2] = (2 * stem.channels + row / 2) * kRow + shift;
    }
  }

  Matrix of_phase(int phase) const {
    const Index c = stem.channels;
    return Matrix(c, (kFirstTap[phase + 1] - kFirstTap[phase]) * c, stem.rounds,
                  [&](Index i, Index k) { return stem.reduce[(k % c * c + i) * 9 + kTaps[kFirstTap[phase] + k / c]]; });
  }

  // The gradient at a chunk's cells, then at the cells below them. If the stem rounds, those rows follow in pairs.
  Index window_size() const { return 3 * stem.channels * kRow; }
  void read(const Chunk& chunk, float* window) const {
    zero_floats(window, 2 * stem.channels * kRow);
    stem.grid.for_runs(chunk.begin, chunk.begin + chunk.length + 1,
                       [&](Index cell, Index row, Index column, Index count) {
                         for (Index y = 0; y < 2 && row + y < grad.h; ++y)
                           reformat_values(grad.at(chunk.image, 0, row + y, column),
                                           window + y * stem.channels * kRow + cell - chunk.begin,
                                           {stem.channels, grad.c_step, kRow}, {count, grad.w_step, 1});
                       });
    if (stem.rounds)
      pair_rows(window, kRow, 2 * stem.channels, chunk.length + 1, window + 2 * stem.channels * kRow, kRow);
  }

  void carry_back(const float* window, int phase, Index length, float* out) const {
    const Index first = kFirstTap[phase] * stem.channels;
    if (!stem.rounds) return combine(transposed[phase], window, rows + first, length, out);
    for (Index i = 0; i < length; i += kTile)
      store_rounded_tile(
          transposed[phase],
          [from = window + i, own = paired_rows + first / 2](Index k) SB_LAMBDA { return from + own[k]; }, out + i);
  }
};

// `sums` receives each part's share of Stem.reduction_sums.
void SB_KERNEL(stem_reduction_sums, const Tensor& image, const StemWeights& weights, const Tensor& grad_output,
               const Tensor& sums) {
  const Stem stem(image, weights);
  const Index c = stem.channels, size = (9 * c + 4) * c;
  double* const totals = sums.required().dense<double>(sums.sizes[0] * size);
  const Reduction reduction(stem, grad_output);
  const Branches branches(stem, Stage::kActivated);
  const Matrix fusion = stem.folded(stem.mix, c, stem.hidden, stem.hidden, Stage::kNormalised);
  for_parts(stem, sums, [&](Index part, Index n, Range chunks) {
    Chunk chunk(stem);
    const Scratch<> window(reduction.window_size()), hidden(room_for(stem.hidden)), fused(room_for(c)),
        back(room_for(c));
    const PartSums sum(totals + part * size, size);
    for (Index number = chunks.begin; number < chunks.end; ++number) {
      chunk.read(n, number);
      reduction.read(chunk, window);
      const Index length = chunk.length;
      for (int phase = 0; phase < kPhases; ++phase) {
        const int32_t* const mask = chunk.mask(phase);
        const bool rounds = stem.rounds;
        branches.run(chunk, phase, hidden);
        combine(fusion, hidden, stem.consecutive, length, fused);
        reduction.carry_back(window, phase, length, back);
        for (Index k = 0; k < c; ++k) {
          const float weight = stem.weight(stem.hidden + k), bias = stem.bias(stem.hidden + k);
          float *const row = fused + k * kRow, *const row_grad = back + k * kRow;
          Vec lanes[4] = {};
          for (Index i = 0; i < length; i += kLanes) {
            const Vec u = load(row + i);
            Vec value;
            const Vec s = keep(silu_derivative(rounds, u * weight + bias, value), mask + i),
                      ds = load(row_grad + i) * s;
            store(row + i, keep(value, mask + i));
            lanes[0] += ds * u, lanes[1] += ds, lanes[2] += s * u, lanes[3] += s;
          }
          SB_UNROLLED_FOR (int term = 0; term < 4; ++term) sum[(9 * c + term) * c + k] += sum_lanes(lanes[term]);
        }
        for (int t = kFirstTap[phase]; t < kFirstTap[phase + 1]; ++t)
          correlate(window + reduction.rows[t * c], c, fused, stem.consecutive, c, length, stem.rounds,
                    sum + kTaps[t] * c * c);
      }
    }
  });
}

// The way back from the result to the branches' BatchNorms.
struct Descent {
  const Stem& stem;
  const Reduction reduction;
  const Branches branches;
  const Matrix fusion, unmix;
  const float *const gates, *const grad_means;

  Descent(const Stem& stem, const Tensor& grad_output, const Tensor& gates, const Tensor& grad_means)
      : stem(stem),
        reduction(stem, grad_output),
        branches(stem, Stage::kNormalised),
        fusion(stem.folded(stem.mix, stem.channels, stem.hidden, stem.hidden, Stage::kNormalised)),
        unmix(stem.hidden, stem.channels, stem.rounds, [&](Index k, Index o) { return stem.mix[o * stem.hidden + k]; }),
        gates(gates.required().dense(2 * stem.image.n * stem.channels)),
        grad_means(grad_means.required().dense(2 * stem.norm_count)) {}

  // Gives a function from the gradient of channel k's BatchNorm's output, and its normalised input, to its input's
  // gradient.
  auto through_norm(Index k) const {
    return [scale = stem.scale(k, Stage::kActivated), mean_product = grad_means[k],
            mean_grad = grad_means[stem.norm_count + k]](Vec grad, Vec normalised)
               SB_LAMBDA { return (grad - mean_grad - normalised * mean_product) * scale; };
  }
};

// One phase of a chunk on that way.
struct Rows {
  const Descent& descent;
  const Stem& stem = descent.stem;
  const Scratch<> window{descent.reduction.window_size()}, normalised{room_for(stem.hidden)},
      hidden{room_for(stem.hidden)}, fused{room_for(stem.channels)}, fused_grad{room_for(stem.channels)},
      hidden_grad{room_for(stem.hidden)};

  // Leaves in `fused_grad` the gradient of the fusion's convolution, and in `hidden_grad` that of the branches'
  // BatchNorms.
  void run(const Chunk& chunk, int phase) const {
    const Index length = chunk.length;
    const int32_t* const mask = chunk.mask(phase);
    const bool rounds = stem.rounds;
    descent.branches.run(chunk, phase, normalised);
    for (Index k = 0; k < stem.hidden; ++k) {
      const float weight = stem.weight(k), bias = stem.bias(k);
      float *const row = normalised + k * kRow, *const values = hidden + k * kRow,
                   *const derivatives = hidden_grad + k * kRow;
      for (Index i = 0; i < length; i += kLanes) {
        const Vec x = keep(load(row + i), mask + i);
        Vec value;
        store(derivatives + i, silu_derivative(rounds, x * weight + bias, value));
        store(values + i, value);
        store(row + i, x);
      }
    }
    combine(descent.fusion, hidden, stem.consecutive, length, fused);
    descent.reduction.carry_back(window, phase, length, fused_grad);
    for (Index k = 0; k < stem.channels; ++k) {
      const float weight = stem.weight(stem.hidden + k), bias = stem.bias(stem.hidden + k);
      const Index at = chunk.image * stem.channels + k;
      const float gate = descent.gates[at], offset = descent.gates[stem.image.n * stem.channels + at];
      const auto through_norm = descent.through_norm(stem.hidden + k);
      float *const row = fused + k * kRow, *const row_grad = fused_grad + k * kRow;
      for (Index i = 0; i < length; i += kLanes) {
        const Vec u = load(row + i);
        Vec value;
        const Vec grad = (load(row_grad + i) * gate + offset) * silu_derivative(rounds, u * weight + bias, value);
        store(row_grad + i, keep(through_norm(grad, u), mask + i));
      }
    }
    with_rounding(rounds, [&](auto rounding) {
      combine_tiles<rounding()>(descent.unmix, fused_grad, stem.consecutive, length,
                                [out = hidden_grad.data(), count = stem.hidden](Index k, Index i, const TwoTiles& tiles)
                                    SB_LAMBDA {
                                      SB_UNROLLED_FOR (int t = 0; t < 2 * kVectors; ++t) {
                                        float* const to = out + k * kRow + i + place(t);
                                        if (k + t / kVectors < count) store(to, load(to) * tiles[t]);
                                      }
                                    });
    });
  }
};

// `mix_sums` and `patch_sums` receive each part's share of Stem.branch_sums.
void SB_KERNEL(stem_branch_sums, const Tensor& image, const StemWeights& weights, const Tensor& grad_output,
               const Tensor& gates, const Tensor& grad_means, const Tensor& mix_sums, const Tensor& patch_sums) {
  const Stem stem(image, weights);
  const Index c = stem.channels, half = c / 2, parts = mix_sums.sizes[0];
  const Index mix_size = (c + 2) * stem.hidden, patch_size = (c + 1) * stem.taps;
  double* const mix_totals = mix_sums.required().dense<double>(parts * mix_size);
  double* const patch_totals = patch_sums.required().dense<double>(parts * patch_size);
  const Descent descent(stem, grad_output, gates, grad_means);
  for_parts(stem, mix_sums, [&](Index part, Index n, Range chunks) {
    Chunk chunk(stem);
    const Rows rows{descent};
    const PartSums mix_sum(mix_totals + part * mix_size, mix_size),
        patch_sum(patch_totals + part * patch_size, patch_size);
    for (Index number = chunks.begin; number < chunks.end; ++number) {
      chunk.read(n, number);
      descent.reduction.read(chunk, rows.window);
      const Index length = chunk.length;
      for (int phase = 0; phase < kPhases; ++phase) {
        rows.run(chunk, phase);
        correlate(rows.fused_grad, c, rows.hidden, stem.consecutive, stem.hidden, length, stem.rounds, mix_sum);
        for (Index k = 0; k < stem.hidden; ++k) {
          Vec sum_product{}, sum_grad{};
          for (Index i = k * kRow; i < k * kRow + length; i += kLanes) {
            const Vec g = load(rows.hidden_grad + i);
            sum_product += g * load(rows.normalised + i), sum_grad += g;
          }
          mix_sum[c * stem.hidden + k] += sum_lanes(sum_product);
          mix_sum[(c + 1) * stem.hidden + k] += sum_lanes(sum_grad);
        }
        const Index* const patch = stem.patch(phase);
        correlate(rows.hidden_grad + stem.edges * kRow, half, chunk.window, patch, stem.taps, length, stem.rounds,
                  patch_sum);
        correlate(rows.normalised + stem.edges * kRow, half, chunk.window, patch, stem.taps, length, stem.rounds,
                  patch_sum + half * stem.taps);
        for (Index tap = 0; tap < stem.taps; ++tap) {
          Vec total{};
          for (Index i = 0; i < length; i += kLanes)
            total += keep(load(chunk.window + patch[tap] + i), chunk.mask(phase) + i);
          patch_sum[c * stem.taps + tap] += sum_lanes(total);
        }
      }
    }
  });
}

// The reverse of Chunk::read: adds a window to the image.
void add_window(const Chunk& chunk, const float* window, const Strided<float>& to) {
  const Stem& stem = chunk.stem;
  stem.grid.for_runs(chunk.begin - 1, chunk.begin + chunk.length + 1,
                     [&](Index cell, Index row, Index column, Index count) {
                       for (Index y = row == 0; y < 4 && 2 * row - 1 + y < to.h; ++y)
                         for (Index c = 0; c < to.c; ++c)
                           for (Index odd = 0; odd < 2; ++odd) {
                             const float* const from = window + window_row(stem, y, odd, c) + cell - chunk.begin;
                             float* const pixel = to.at(chunk.image, c, 2 * row - 1 + y, 2 * column + odd);
                             const Index present = std::min(count, (to.w + 1 - odd) / 2 - column), step = 2 * to.w_step;
                             for (Index i = 0; i < present; ++i) pixel[i * step] += from[i];
                           }
                     });
}

// Adds the image's gradient to `grad_image`; `filters` is hidden×taps, Sobel's included. A chunk reaches into the rows
// next to its own, so the even bands of an image go first and the odd ones after them.
void SB_KERNEL(stem_image_grad, const Tensor& image, const StemWeights& weights, const Tensor& grad_output,
               const Tensor& gates, const Tensor& grad_means, const Tensor& filters, const Tensor& grad_image) {
  const Stem stem(image, weights);
  const Descent descent(stem, grad_output, gates, grad_means);
  const auto image_grad = grad_image.required().strided(stem.image);
  const float* const taps = filters.required().dense(stem.hidden * stem.taps);
  const Matrix unfilter(stem.taps, stem.hidden, stem.rounds,
                        [&](Index tap, Index k) { return taps[k * stem.taps + tap]; });
  const Index band = ceil_div(2 * stem.grid.pitch + 2, kChunk), pairs = ceil_div(stem.grid.chunks, 2 * band);
  const Index work = stem.image.n * stem.grid.cells * 9 * stem.channels * stem.channels / kLanes;
  for (Index odd = 0; odd < 2; ++odd)
    parallel_ranges(stem.image.n * pairs, work, [&](Range tasks) {
      Chunk chunk(stem);
      const Rows rows{descent};
      const Scratch<> window(window_size(stem)), patch_grad(room_for(stem.taps));
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index first = (task % pairs * 2 + odd) * band;
        for (Index number = first; number < std::min(first + band, stem.grid.chunks); ++number) {
          chunk.read(task / pairs, number);
          descent.reduction.read(chunk, rows.window);
          zero_floats(window, window_size(stem));
          const Index length = chunk.length;
          for (int phase = 0; phase < kPhases; ++phase) {
            rows.run(chunk, phase);
            for (Index k = 0; k < stem.hidden; ++k) {
              const auto through_norm = descent.through_norm(k);
              float* const row = rows.hidden_grad + k * kRow;
              for (Index i = 0; i < length; i += kLanes)
                store(row + i,
                      keep(through_norm(load(row + i), load(rows.normalised + k * kRow + i)), chunk.mask(phase) + i));
            }
            combine(unfilter, rows.hidden_grad, stem.consecutive, length, patch_grad);
            for (Index tap = 0; tap < stem.taps; ++tap) {
              float* const to = window + stem.patch(phase)[tap];
              for (Index i = 0; i < length; i += kLanes)
                store(to + i, load(to + i) + load(patch_grad + tap * kRow + i));
            }
          }
          add_window(chunk, window, image_grad);
        }
      }
    });
}

}  // namespace
}  // namespace sb::stem
