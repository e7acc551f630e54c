// Element-wise kernels see a map of any floating dtype as cache-sized blocks of fp32 pixels.
#pragma once

#include <numeric>

#include "cpu/bfloat16.h"

namespace sb {

template <class T>
struct BlockOf {
  T* data;
  Index pitch;
  T* row(Index index) const { return data + index * pitch; }
};
using Block = BlockOf<float>;

// As `store`, but it rounds the subnormal numbers that the processor's conversion to bf16 would take as zeros.
template <class T>
SB_INLINE void store_exactly(T* to, Vec value, Index lanes) {
#ifdef __AVX512DQ__
  constexpr int kSubnormal = 0x20;
  if constexpr (std::is_same_v<T, BFloat16>)
    if (__builtin_expect(_mm512_fpclass_ps_mask(value, kSubnormal), 0))
      return store_integers(&to->bits, to_bfloat16(value), lanes);
#endif
  store(to, value, lanes);
}

// A channels-last map, or None.
class PixelMap {
 public:
  PixelMap() = default;
  PixelMap(const Tensor& tensor, Shape shape);
  explicit operator bool() const { return data_ != nullptr; }
  bool is_dense() const { return !data_ || pitch_ == channels_; }
  bool is_fp32() const { return dtype_ == DType::kFloat32; }
  bool is_bfloat16() const { return dtype_ == DType::kBFloat16; }
  // Sees each run of `count` dense pixels as one, so that narrow maps fill their vectors.
  void fold(Index count) { channels_ *= count, pitch_ *= count; }

  // The pixels where they lie. T must be the map's own type.
  template <class T>
  BlockOf<T> in_place(Range pixels) const {
    return {data_ ? static_cast<T*>(data_) + pixels.begin * pitch_ : nullptr, pitch_};
  }
  // Where a kernel puts these pixels: in the map itself if it is fp32, otherwise in `buffer` until `write`.
  Block target(Range pixels, float* buffer) const {
    if (!data_) return {nullptr, 0};
    return is_fp32() ? in_place<float>(pixels) : Block{buffer, channels_};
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
