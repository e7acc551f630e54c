#include "cpu/sobel_stem/sobel_stem.h"

#include <cmath>

namespace sb::stem {
namespace {

template <int First>
constexpr int pick_alternate(int i) {
  return 2 * i + First;
}
// Every third element of three vectors, in two steps: those in the first two vectors, then those in the last.
template <int First>
constexpr int pick_thirds(int i) {
  return (3 * i + First) % (2 * kLanes);
}
template <int First>
constexpr int pick_last_thirds(int i) {
  return 3 * i + First < 2 * kLanes ? i : 3 * i + First - kLanes;
}

template <int First>
SB_INLINE Vec thirds(const Vec* values) {
  return shuffle<pick_last_thirds<First>>(shuffle<pick_thirds<First>>(values[0], values[1]), values[2]);
}

// Splits a run of an image row with interleaved channels into a row for each column phase and channel. It writes whole
// vectors, with zeros past the `available` pixels.
template <int Channels, class T>
void split(const T* from, Index available, Index cells, float* even, float* odd) {
  for (Index i = 0; i < cells; i += kLanes) {
    const T* const source = from + 2 * i * Channels;
    const Index left = (available - 2 * i) * Channels;
    Vec values[2 * Channels];
    if (left >= 2 * Channels * kLanes) {
      SB_UNROLLED_FOR (int v = 0; v < 2 * Channels; ++v) values[v] = load(source + v * kLanes);
    } else {
      SB_UNROLLED_FOR (int v = 0; v < 2 * Channels; ++v)
        values[v] = load(source + v * kLanes, std::clamp<Index>(left - v * kLanes, 0, kLanes));
    }
    const auto write = [&](Index channel, Vec a, Vec b) SB_LAMBDA {
      store(even + channel * kRow + i, shuffle<pick_alternate<0>>(a, b));
      store(odd + channel * kRow + i, shuffle<pick_alternate<1>>(a, b));
    };
    if constexpr (Channels == 1) {
      write(0, values[0], values[1]);
    } else {
      write(0, thirds<0>(values), thirds<0>(values + 3));
      write(1, thirds<1>(values), thirds<1>(values + 3));
      write(2, thirds<2>(values), thirds<2>(values + 3));
    }
  }
}

template <bool Rounds, bool Activates>
void sobel(const float* window, const Index* taps, Index length, const float* scale, const float* shift, float* out) {
  const float* row[9];
  SB_UNROLLED_FOR (int t = 0; t < 9; ++t) row[t] = window + taps[t];
  const float x_scale = scale[0], y_scale = scale[1], x_shift = shift[0], y_shift = shift[1];
  for (Index first = 0; first < length; first += kTile) {
    TwoTiles tiles;
    SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
      const Index i = first + v * kLanes;
      const Vec falling = load(row[8] + i) - load(row[0] + i), rising = load(row[2] + i) - load(row[6] + i);
      const Vec dx = (load(row[5] + i) - load(row[3] + i)) * 2.0f + (falling + rising);
      const Vec dy = (load(row[7] + i) - load(row[1] + i)) * 2.0f + (falling - rising);
      tiles[v] = dx * x_scale + x_shift, tiles[kVectors + v] = dy * y_scale + y_shift;
    }
    if (Activates) silu<Rounds>(tiles);
    store_tiles(out + first, tiles);
  }
}

}  // namespace

Stem::Stem(const Tensor& input, const StemWeights& weights)
    : image(input),
      rounds(weights.in_bfloat16 && kHasBFloat16),
      grid(image),
      taps(9 * image.c),
      edges(2 * image.c),
      channels(weights.mix.sizes[0]),
      hidden(edges + channels / 2),
      norm_count(weights.norms.sizes[1]),
      texture(weights.texture.required().dense(channels / 2 * taps)),
      mix(weights.mix.required().dense(channels * hidden)),
      reduce(weights.reduce.required().dense(9 * channels * channels)),
      norms(weights.norms.required().dense(5 * norm_count)),
      consecutive(hidden + channels),
      patch_rows(kPhases * taps) {
  require(input.count() > 0 && channels >= 2 && channels % 2 == 0, "expected an image and an even number of channels");
  require(norm_count == hidden + channels || norm_count == hidden + 2 * channels, "expected three or four BatchNorms");
  require(image.w == 1 || image.w_step == 1 || (image.c == 3 && image.w_step == 3 && image.c_step == 1),
          "expected an image of contiguous rows");
  for (Index k = 0; k < hidden + channels; ++k) consecutive[k] = k * kRow;
  for (int phase = 0; phase < kPhases; ++phase)
    for (Index tap = 0; tap < taps; ++tap) {
      const Index y = phase / 2 + tap % 9 / 3, x = phase % 2 + tap % 3 + 1;  // from the start of the cell before
      patch_rows[phase * taps + tap] = window_row(*this, y, x % 2, tap / 9) + x / 2 - 1;
    }
}

float Stem::scale(Index k, Stage stage) const {
  if (stage == Stage::kRaw) return 1;
  return (stage == Stage::kActivated ? weight(k) : 1) /
         std::sqrt(norms[3 * norm_count + k] + norms[4 * norm_count + k]);
}

float Stem::shift(Index k, Stage stage) const {
  if (stage == Stage::kRaw) return 0;
  return (stage == Stage::kActivated ? bias(k) : 0) - norms[2 * norm_count + k] * scale(k, stage);
}

Matrix Stem::folded(const float* filter, Index outputs, Index depth, Index first, Stage stage) const {
  return Matrix(
      outputs, depth, rounds, [&](Index o, Index k) { return filter[o * depth + k]; },
      [&](Index o) { return std::pair(scale(first + o, stage), shift(first + o, stage)); });
}

void Chunk::read(Index n, Index number) {
  const StridedValues& x = stem.image;
  image = n;
  begin = number * kChunk;
  length = stem.grid.length(number);

  zero_floats(window, window_size(stem));
  stem.grid.for_runs(begin - 1, begin + length + 1, [&](Index cell, Index row, Index column, Index count) {
    for (Index y = row == 0; y < 4 && 2 * row - 1 + y < x.h; ++y) {
      float* const even = window + window_row(stem, y, 0, 0) + cell - begin;
      float* const odd = window + window_row(stem, y, 1, 0) + cell - begin;
      x.at(n, 0, 2 * row - 1 + y, 2 * column).typed([&](const auto* from) {
        if (x.w > 1 && x.w_step == 3) split<3>(from, x.w - 2 * column, count, even, odd);
        else
          for (Index c = 0; c < x.c; ++c)
            split<1>(from + c * x.c_step, x.w - 2 * column, count, even + c * kRow, odd + c * kRow);
      });
    }
  });

  std::fill_n(masks.data(), kPhases * kChunk, 0);
  std::fill_n(pixels, kPhases, 0);
  stem.grid.for_runs(begin, begin + length, [&](Index cell, Index row, Index column, Index count) {
    for (int phase = 0; phase < kPhases && 2 * row + phase / 2 < x.h; ++phase) {
      const Index present = std::min(count, (x.w + 1 - phase % 2) / 2 - column);
      std::fill_n(masks + phase * kChunk + cell - begin, present, -1);
      pixels[phase] += present;
    }
  });
}

void Chunk::fetch_next(int quarter) const {
  const StridedValues& x = stem.image;
  const Index first = begin + kChunk + quarter * kChunk / 4, planes = x.w_step == 1 ? x.c : 1;
  stem.grid.for_runs(first, first + kChunk / 4, [&](Index, Index row, Index column, Index count) {
    for (Index y = 2 * row + 1; y < std::min(2 * row + 3, x.h);
         ++y)  // the two rows above were read with the last cells
      for (Index c = 0; c < planes; ++c)
        x.at(image, c, y, 2 * column).typed([&](const auto* from) SB_LAMBDA {
          for (Index i = 0; i < 2 * count * x.w_step; i += kLine * sizeof(float) / sizeof(*from)) prefetch(from + i);
        });
  });
}

Branches::Branches(const Stem& stem, Stage stage)
    : stage_(stage),
      edge_scale_(stem.edges),
      edge_shift_(stem.edges),
      texture_(stem.folded(stem.texture, stem.channels / 2, stem.taps, stem.edges, stage)) {
  for (Index k = 0; k < stem.edges; ++k) edge_scale_[k] = stem.scale(k, stage), edge_shift_[k] = stem.shift(k, stage);
}

void Branches::run(const Chunk& chunk, int phase, float* out) const {
  const Stem& stem = chunk.stem;
  chunk.fetch_next(phase);
  const bool activate = stage_ == Stage::kActivated;
  const auto edge_maps = !activate ? sobel<false, false> : stem.rounds ? sobel<true, true> : sobel<false, true>;
  for (Index k = 0; k < stem.edges; k += 2)
    edge_maps(chunk.window, stem.patch(phase) + k / 2 * 9, chunk.length, edge_scale_ + k, edge_shift_ + k,
              out + k * kRow);
  combine(texture_, chunk.window, stem.patch(phase), chunk.length, out + stem.edges * kRow, activate);
}

}  // namespace sb::stem
