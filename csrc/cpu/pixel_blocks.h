// Element-wise kernels see a map of any floating dtype as cache-sized blocks of fp32 pixels.
#pragma once

#include <numeric>

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace sb {

struct Block {
  float* data;
  Index pitch;
  float* row(Index index) const { return data + index * pitch; }
};

// A channels-last map, or None.
class PixelMap {
 public:
  PixelMap() = default;
  PixelMap(const Tensor& tensor, Shape shape);
  explicit operator bool() const { return data_ != nullptr; }
  bool is_dense() const { return !data_ || pitch_ == channels_; }
  bool is_fp32() const { return dtype_ == DType::kFloat32; }
  // Sees each run of `count` dense pixels as one, so that narrow maps fill their vectors.
  void fold(Index count) { channels_ *= count, pitch_ *= count; }

  // Where a kernel puts these pixels: in the map itself if it is fp32, otherwise in `buffer` until `write`.
  Block target(Range pixels, float* buffer) const {
    if (!data_) return {nullptr, 0};
    return is_fp32() ? Block{static_cast<float*>(data_) + pixels.begin * pitch_, pitch_} : Block{buffer, channels_};
  }
  Block read(Range pixels, float* buffer) const {
    if (data_ && !is_fp32()) widen(pixels, buffer);
    return target(pixels, buffer);
  }
  void write(Range pixels, const float* buffer) const {
    if (data_ && !is_fp32()) narrow(pixels, buffer);
  }

 private:
  void widen(Range pixels, float* to) const;
  void narrow(Range pixels, const float* from) const;
  void* data_ = nullptr;
  DType dtype_ = DType::kAbsent;
  Index channels_ = 0, pitch_ = 0;
};

// Copy one value for each channel, from and to a vector of any floating dtype and stride.
void read_channels(const Tensor& vector, Index channels, float* to);
void write_channels(const Tensor& vector, Index channels, const float* from);

// How many dense pixels of a narrow map fill whole vectors together.
inline Index pixels_to_fold(Index channels) { return channels < 2 * kLanes ? kLanes / std::gcd(channels, kLanes) : 1; }

// How many pixels of this width make a block.
inline Index block_pixels(Index channels) { return std::max<Index>(8, 1024 / channels); }

}  // namespace sb
