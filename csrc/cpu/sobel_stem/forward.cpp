// The Sobel stem's batch statistics and its result.
#include "cpu/eca.h"
#include "cpu/pages.h"
#include "cpu/reformat.h"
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
    const Scratch<> hidden(stem.hidden * kRow), fused(stem.channels * kRow);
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
// follows a margin of zeros, which is the padding above the image.
struct Planes {
  const Index margin, step, per_image;

  explicit Planes(const Stem& stem)
      : margin(round_up(stem.grid.pitch + 1, kLine)),
        step((ceil_div(margin + round_up(stem.grid.cells, kTile), kLine) | 1) * kLine),
        per_image(kPhases * stem.channels * step) {}
};

// Writes a chunk's features, and their sum for each channel.
void write_features(const Chunk& chunk, const Branches& branches, const Matrix& fusion, const Planes& planes,
                    float* features, float* sums) {
  const Stem& stem = chunk.stem;
  const Scratch<> hidden(stem.hidden * kRow), lane_sums(stem.channels * kLanes, 0.0f);
  if (chunk.begin == 0)
    for (Index plane = 0; plane < kPhases * stem.channels; ++plane)
      zero_floats(features + plane * planes.step, planes.margin);
  for (int phase = 0; phase < kPhases; ++phase) {
    branches.run(chunk, phase, hidden);
    float* const out = features + phase * stem.channels * planes.step + planes.margin + chunk.begin;
    combine_tiles(fusion, hidden, stem.consecutive, chunk.length,
                  [out, step = planes.step, mask = chunk.mask(phase), totals = lane_sums.data()](
                      Index o, Index i, const Tile& tile) SB_LAMBDA {
                    Vec total = load(totals + o * kLanes);
                    SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
                      const Vec value = keep(activate<Activation::kSilu>(tile[v]), mask + i + v * kLanes);
                      store(out + o * step + i + v * kLanes, value);
                      prefetch(out + o * step + i + v * kLanes + kChunk);
                      total += value;
                    }
                    store(totals + o * kLanes, total);
                  });
  }
  for (Index o = 0; o < stem.channels; ++o) sums[o] = sum_lanes(load(lane_sums + o * kLanes));
}

// The stride-2 convolution of one image's chunks.
void write_result(const Stem& stem, const Matrix& reduction, const Planes& planes, const float* features, Index n,
                  Range chunks, const Strided<float>& result) {
  const Scratch<Index> taps(9 * stem.channels);
  for (Index k = 0; k < 9 * stem.channels; ++k) {
    const Index y = k % 9 / 3, x = k % 3, phase = 2 * (y != 1) + (x != 1);
    taps[k] = (phase * stem.channels + k / 9) * planes.step - (y == 0) * stem.grid.pitch - (x == 0);
  }
  // The next chunk's features come from memory a line at a time: asking for a tile's worth at once stalls the core.
  const Scratch<Index> ahead(reduction.steps());
  constexpr Index kTileLines = ceil_div(kTile, kLine);
  for (Index step = 0; step < reduction.steps(); ++step) {
    const Index line = step * kPhases * stem.channels * kTileLines / reduction.steps();
    ahead[step] = line / kTileLines * planes.step + line % kTileLines * kLine + kChunk;
  }
  const Scratch<> rows(stem.channels * kRow);
  const bool activates = stem.norm_count > stem.hidden + stem.channels;
  for (Index number = chunks.begin; number < chunks.end; ++number) {
    const Index begin = number * kChunk, length = stem.grid.length(number);
    const float* const from = features + planes.margin + begin;
    const float* const to = result.at(n, 0, begin / stem.grid.pitch, begin % stem.grid.pitch);
    const auto finish = [=, out = rows.data(), channel_step = result.c_step == 1 ? kTile : result.c_step,
                         pixel_step = result.w_step](Index o, Index i, const Tile& tile) SB_LAMBDA {
      SB_UNROLLED_FOR (int v = 0; v < kVectors; ++v)
        store(out + o * kRow + i + v * kLanes, activates ? activate<Activation::kSilu>(tile[v]) : tile[v]);
      SB_UNROLLED_FOR (Index line = 0; line < kTile; line += kLine)
        prefetch(to + o * channel_step + i * pixel_step + line);
    };
    combine_tiles(reduction, from, taps, length, finish, ahead);
    stem.grid.for_runs(begin, begin + length, [&](Index cell, Index row, Index column, Index count) {
      reformat_block(rows + cell - begin, result.at(n, 0, row, column), {stem.channels, kRow, result.c_step},
                     {count, 1, result.w_step});
    });
  }
}

// `pooled`, 2×N×C, receives the features' means and their gates. Images go in groups whose features stay in cache.
void SB_KERNEL(stem_forward, const Tensor& image, const StemWeights& weights, const Tensor& attention,
               const Tensor& result, const Tensor& pooled) {
  const Stem stem(image, weights);
  const Index channels = stem.channels, chunks = stem.grid.chunks, images = stem.image.n;
  const auto out = result.required().strided(stem.result_shape());
  const float* const gate_weights = attention.dense(attention.count());
  float *const means = pooled.required().dense(2 * images * channels), *const gates = means + images * channels;

  const Branches branches(stem, Stage::kActivated);
  const Matrix fusion = stem.folded(stem.mix, channels, stem.hidden, stem.hidden, Stage::kActivated);
  const Index last_norm = stem.hidden + channels;
  const Matrix reduction = stem.folded(stem.reduce, channels, 9 * channels, last_norm,
                                       stem.norm_count > last_norm ? Stage::kActivated : Stage::kRaw);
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
        write_features(chunk, branches, fusion, planes, features + task / chunks * planes.per_image,
                       sums + task * channels);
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
        const Matrix gated(reduction, gates + (first + i) * channels, 9);
        write_result(stem, gated, planes, features + i * planes.per_image, first + i, own, out);
      }
    });
  }
}

}  // namespace
}  // namespace sb::stem
