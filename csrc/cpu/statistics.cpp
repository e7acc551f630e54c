#include "cpu/statistics.h"

#include "cpu/pixel_blocks.h"

namespace sb {

void Moments::merge_channel(Index c, double before, double count, double mean, double squares) {
  const double gap = mean - mean_[c], share = count / (before + count);
  mean_[c] += gap * share;
  squares_[c] += squares + gap * gap * before * share;
}

// Each run of pixels is summed in fp32 about a guess at its mean, and merged in fp64.
template <class T>
void Moments::add(const T* pixels, Index count, Index pitch) {
  constexpr Index kRun = 1024, kSamples = 8;
  const Index channels = Index(mean_.size());
  const Index fold = pitch == channels ? pixels_to_fold(channels) : 1, size = padded(fold * channels);
  const Scratch<> memory(3 * size);
  float *const guess = memory, *const sums = guess + size, *const squares = sums + size;
  while (count) {
    const Index together = count >= fold ? fold : 1, rows = std::min(kRun, count / together);
    const Index width = channels * together, step = pitch * together,
                block = std::max<Index>(8, 8192 / Index(sizeof(T)) / width);
    for_vectors(width, [&](Index c, Index lanes) SB_LAMBDA {
      Vec total{};
      for (Index i = 0; i < kSamples; ++i)
        total += load(pixels + (2 * i + 1) * rows / (2 * kSamples) * step + c, lanes);
      store(guess + c, total / float(kSamples)), store(sums + c, Vec{}), store(squares + c, Vec{});
    });
    for (Index first = 0; first < rows; first += block)
      for_vectors(width, [&](Index c, Index lanes) SB_LAMBDA {
        const Vec centre = load(guess + c);
        Vec sum{}, square{}, other_sum{}, other_square{};
        const auto take = [&](Index row, Vec& sum, Vec& square) SB_LAMBDA {
          __builtin_prefetch(pixels + (row + block) * step + c);
          const Vec distance = load(pixels + row * step + c, lanes) - centre;
          sum += distance, square += distance * distance;
        };
        Index row = first;
        const Index end = std::min(rows, first + block);
        for (; row + 1 < end; row += 2) take(row, sum, square), take(row + 1, other_sum, other_square);
        if (row < end) take(row, sum, square);
        store(sums + c, load(sums + c) + (sum + other_sum));
        store(squares + c, load(squares + c) + (square + other_square));
      });
    for (Index part = 0; part < together; ++part, count_ += rows)
      for (Index c = 0; c < channels; ++c) {
        const Index i = part * channels + c;
        const double shift = sums[i] * (1.0 / rows);
        merge_channel(c, count_, rows, guess[i] + shift, squares[i] - shift * sums[i]);
      }
    pixels += rows * step, count -= rows * together;
  }
}
template void Moments::add(const float*, Index, Index);
template void Moments::add(const BFloat16*, Index, Index);

void Moments::merge(const Moments& other) {
  if (!other.count_) return;
  for (size_t c = 0; c < mean_.size(); ++c) merge_channel(c, count_, other.count_, other.mean_[c], other.squares_[c]);
  count_ += other.count_;
}

void Moments::write(std::vector<Moments>& parts, float* mean, float* variance) {
  Moments& all = parts[0];
  for (size_t part = 1; part < parts.size(); ++part) all.merge(parts[part]);
  for (size_t c = 0; c < all.mean_.size(); ++c)
    mean[c] = all.mean_[c], variance[c] = std::max(all.squares_[c] / all.count_, 0.0);
}

namespace {

// Counts a batch, and moves the running mean and variance towards its own, the two rows of `statistics`.
void SB_KERNEL(track, const Tensor& statistics, const Tensor& mean, const Tensor& variance, const Tensor& batches,
               float momentum, float unbias) {
  require(statistics.rank == 2 && statistics.sizes[0] == 2 && statistics.strides[1] == 1 &&
              statistics.dtype == DType::kFloat32,
          "expected 2×C statistics in fp32");
  const Index channels = statistics.sizes[1];
  const Scratch<> values(channels);
  const auto move = [&](const Tensor& running, Index row, float factor) {
    const float* const batch = static_cast<float*>(statistics.address) + row * statistics.strides[0];
    read_channels(running, channels, values);
    for (Index c = 0; c < channels; ++c) {  // as torch's `lerp_`, which is exact at both ends
      const float target = batch[c] * factor, gap = target - values[c];
      values[c] = momentum < 0.5f ? values[c] + momentum * gap : target - (1 - momentum) * gap;
    }
    write_channels(running, channels, values);
  };
  move(mean, 0, 1), move(variance, 1, unbias);
  ++*batches.required().dense<int64_t>(1);
}

}  // namespace
}  // namespace sb
