// The Sobel stem's batch statistics and its result.
#include "cpu/eca.h"
#include "cpu/pages.h"
#include "cpu/sobel_stem/sobel_stem.h"

namespace sb::stem {
namespace {

// Adds a row's values and their squares to sums in double. The fp32 sums are of differences from the row's own mean.
void add_moments(const float* row, const Chunk& chunk, int phase, double& sum, double& squares) {
  const int32_t* const mask = chunk.mask(phase);
  const Index count = chunk.pixels[phase];
  Vec total{}, first{}, second{};
  for (Index i = 0; i < chunk.length; i += kLanes) total += keep(load(row + i), mask + i);
  const float centre = sum_lanes(total) / float(count);
  for (Index i = 0; i < chunk.length; i += kLanes) {
    const Vec difference = keep(load(row + i) - centre, mask + i);
    first += difference;
    second += difference * difference;
  }
  const double differences = sum_lanes(first);
  sum += differences + double(centre) * count;
  squares += sum_lanes(second) + centre * (2 * differences + double(centre) * count);
}

// Fills `sums`, parts×2×C, from the values and the squares that the branches' BatchNorms are given, or the fusion's.
void SB_KERNEL(stem_moments, const Tensor& image, const StemWeights& weights, bool of_fusion, const Tensor& sums) {
  const Stem stem(image, weights);
  const Index count = of_fusion ? stem.channels : stem.hidden;
  double* const totals = sums.required().dense<double>(sums.sizes[0] * 2 * count);
  const Branches branches(stem, of_fusion ? Stage::kActivated : Stage::kRaw);
  const Matrix fusion = stem.folded(stem.mix, stem.channels, stem.hidden, stem.hidden, Stage::kRaw);
  for_parts(stem, sums, [&](Index part, Index n, Range chunks) {
    Chunk chunk(stem);
    const Scratch<> hidden(room_for(stem.hidden)), fused(room_for(stem.channels));
    const PartSums sum(totals + part * 2 * count, 2 * count);
    for (Index number = chunks.begin; number < chunks.end; ++number) {
      chunk.read(n, number);
      for (int phase = 0; phase < kPhases; ++phase) {
        if (!chunk.pixels[phase]) continue;
        branches.run(chunk, phase, hidden);
        if (of_fusion) combine(fusion, hidden, stem.consecutive, chunk.length, fused);
        for (Index k = 0; k < count; ++k)
          add_moments((of_fusion ? fused : hidden) + k * kRow, chunk, phase, sum[k], sum[count + k]);
      }
    }
  });
}

// The fused features, the one full-resolution tensor: a plane of cells for each image, phase and channel. Each plane
// follows a margin of zeros, which is the padding above the image. If the stem rounds, a plane has two channels in
// bf16.
struct Planes {
  const Index per_phase, margin, step, per_image;

  explicit Planes(const Stem& stem)
      : per_phase(stem.rounds ? stem.channels / 2 : stem.channels),
        margin(round_up(stem.grid.pitch + 1, kLine)),
        step((ceil_div(margin + round_up(stem.grid.cells, kTile), kLine) | 1) * kLine),
        per_image(kPhases * per_phase * step) {}
};

// Writes a chunk's features, and their sum for each channel.
template <bool Rounds>
void write_features(const Chunk& chunk, const Branches& branches, const Matrix& fusion, const Planes& planes,
                    float* features, float* sums) {
  const Stem& stem = chunk.stem;
  const Scratch<> hidden(room_for(stem.hidden)), lane_sums(stem.channels * kLanes, 0.0f);
  if (chunk.begin == 0)
    for (Index plane = 0; plane < kPhases * planes.per_phase; ++plane)
      zero_floats(features + plane * planes.step, planes.margin);
  for (int phase = 0; phase < kPhases; ++phase) {
    branches.run(chunk, phase, hidden);
    float* const out = features + phase * planes.per_phase * planes.step + planes.margin + chunk.begin;
    combine_tiles<Rounds>(
        fusion, hidden, stem.consecutive, chunk.length,
        [out, step = planes.step, mask = chunk.mask(phase), totals = lane_sums.data()](Index o, Index i,
                                                                                       TwoTiles& tiles) SB_LAMBDA {
          silu<Rounds>(tiles);
          SB_UNROLLED_FOR (int row = 0; row < 2; ++row) {
            Vec total = load(totals + (o + row) * kLanes);
            SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v)
              total += tiles[row * kVectors + v] = keep(tiles[row * kVectors + v], mask + i + v * kLanes);
            store(totals + (o + row) * kLanes, total);
          }
          SB_UNROLLED_FOR (int t = 0; t < (Rounds ? 1 : 2) * kVectors; ++t) {
            float* const to = out + (Rounds ? o / 2 : o + t / kVectors) * step + i + t % kVectors * kLanes;
            store(to, Rounds ? pairs_interleaved(tiles[t % kVectors], tiles[t % kVectors + kVectors]) : tiles[t]);
            prefetch(to + kChunk);
          }
        });
  }
  for (Index o = 0; o < stem.channels; ++o) sums[o] = sum_lanes(load(lane_sums + o * kLanes));
}

// The stride-2 filter with the last BatchNorm and one image's gates folded in. It goes by plane, then by tap.
Matrix gated_reduction(const Stem& stem, const float* gates) {
  const Index channels = stem.channels, first = stem.hidden + channels;
  const Stage stage = stem.norm_count > first ? Stage::kActivated : Stage::kRaw;
  std::vector<float> scales(channels);
  for (Index o = 0; o < channels; ++o) scales[o] = stem.scale(first + o, stage);
  const auto weight = [&](Index o, Index k) {
    const Index channel = stem.rounds ? k / 18 * 2 + k % 2 : k / 9, tap = (stem.rounds ? k / 2 : k) % 9;
    return stem.reduce[(o * channels + channel) * 9 + tap] * scales[o] * gates[channel];
  };
  return Matrix(channels, 9 * channels, stem.rounds, weight,
                [&](Index o) { return std::pair(1.0f, stem.shift(first + o, stage)); });
}

// The stride-2 convolution of one image's chunks.
template <bool Rounds>
void write_result(const Stem& stem, const Matrix& reduction, const Planes& planes, const float* features, Index n,
                  Range chunks, const StridedValues& result) {
  const Scratch<Index> taps(reduction.steps);
  for (Index k = 0; k < reduction.steps; ++k) {
    const Index y = k % 9 / 3, x = k % 3, phase = 2 * (y != 1) + (x != 1);
    taps[k] = (phase * planes.per_phase + k / 9) * planes.step - (y == 0) * stem.grid.pitch - (x == 0);
  }
  // The next chunk's features come from memory a line at a time: asking for a tile's worth at once stalls the core.
  const Scratch<Index> ahead(reduction.all_steps());
  constexpr Index kTileLines = ceil_div(kTile, kLine);
  for (Index step = 0; step < reduction.all_steps(); ++step) {
    const Index line = step * kPhases * planes.per_phase * kTileLines / reduction.all_steps();
    ahead[step] = line / kTileLines * planes.step + line % kTileLines * kLine + kChunk;
  }
  const Scratch<> rows(stem.channels * kRow);
  const bool activates = stem.norm_count > stem.hidden + stem.channels;
  for (Index number = chunks.begin; number < chunks.end; ++number) {
    const Index begin = number * kChunk, length = stem.grid.length(number);
    const float* const from = features + planes.margin + begin;
    const Values to = result.at(n, 0, begin / stem.grid.pitch, begin % stem.grid.pitch);
    const Index bytes = to.is_bfloat16 ? 2 : 4, pixel_step = result.w_step * bytes;
    const Index channel_step = (result.c_step == 1 ? kTile : result.c_step) * bytes;
    for (Index i = 0; i < length; i += kTile) {
      const auto row = [from = from + i, taps = taps.data()](Index k) SB_LAMBDA { return from + taps[k]; };
      const auto finish = [=, out = rows + i, next = static_cast<char*>(to.address) + i * pixel_step](
                              Index o, TwoTiles& tiles) SB_LAMBDA {
        if (activates) silu<Rounds>(tiles);
        store_tiles(out + o * kRow, tiles);
        SB_UNROLLED_FOR (Index line = 0; line < kTile; line += kLine)
          prefetch(next + o * channel_step + line * bytes), prefetch(next + (o + 1) * channel_step + line * bytes);
      };
      combine_tile<Rounds>(reduction, row, finish, from + i, ahead);
    }
    stem.grid.for_runs(begin, begin + length, [&](Index cell, Index row, Index column, Index count) {
      reformat_values(rows + cell - begin, result.at(n, 0, row, column), {stem.channels, kRow, result.c_step},
                      {count, 1, result.w_step});
    });
  }
}

// `pooled`, 2×N×C, receives the features' means and their gates. Images go in groups whose features stay in cache.
void SB_KERNEL(stem_forward, const Tensor& image, const StemWeights& weights, const Tensor& attention,
               const Tensor& result, const Tensor& pooled) {
  const Stem stem(image, weights);
  const Index channels = stem.channels, chunks = stem.grid.chunks, images = stem.image.n;
  const StridedValues out(result.required(), stem.result_shape());
  const float* const gate_weights = attention.dense(attention.count());
  float *const means = pooled.required().dense(2 * images * channels), *const gates = means + images * channels;

  const Branches branches(stem, Stage::kActivated);
  const Matrix fusion = stem.folded(stem.mix, channels, stem.hidden, stem.hidden, Stage::kActivated);
  const Planes planes(stem);
  constexpr Index kCachedFloats = 1 << 17;  // for each thread
  const Index group = std::clamp<Index>(thread_count() * kCachedFloats / planes.per_image, 1, images);
  const Scratch<> features(group * planes.per_image), sums(group * chunks * channels);
  advise_huge_pages(features, group * planes.per_image * sizeof(float));

  for (Index first = 0; first < images; first += group) {
    const Index count = std::min(group, images - first),
                work = count * stem.grid.cells * 9 * channels * channels / kLanes;
    parallel_ranges(count * chunks, work, [&](Range tasks) {
      Chunk chunk(stem);
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        chunk.read(first + task / chunks, task % chunks);
        with_rounding(stem.rounds, [&](auto rounds) {
          write_features<rounds()>(chunk, branches, fusion, planes, features + task / chunks * planes.per_image,
                                   sums + task * channels);
        });
      }
    });
    for (Index i = 0; i < count; ++i) {
      const Index at = (first + i) * channels;
      add_parts(sums + i * chunks * channels, chunks, channels, 1.0 / double(stem.image.h * stem.image.w), means + at);
      if (gate_weights) channel_gates(means + at, channels, gate_weights, attention.count(), gates + at);
      else std::fill_n(gates + at, channels, 1.0f);
    }
    parallel_ranges(count * chunks, work, [&](Range tasks) {
      for (Index i = tasks.begin / chunks; i * chunks < tasks.end; ++i) {
        const Range own{std::max<Index>(tasks.begin - i * chunks, 0), std::min(tasks.end - i * chunks, chunks)};
        const Matrix gated = gated_reduction(stem, gates + (first + i) * channels);
        with_rounding(stem.rounds, [&](auto rounds) {
          write_result<rounds()>(stem, gated, planes, features + i * planes.per_image, first + i, own, out);
        });
      }
    });
  }
}

}  // namespace
}  // namespace sb::stem
