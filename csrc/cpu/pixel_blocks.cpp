#include "cpu/pixel_blocks.h"

namespace sb {
namespace {

using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using ShortVec = uint16_t __attribute__((vector_size(kLanes * 2)));

SB_INLINE Vec from_half(Bits half) {
  const Bits magnitude = (half & 0x7fff) << 13, exponent = magnitude & 0x0f800000;
  const Bits subnormal = Bits(Vec(magnitude + (113u << 23)) - 0x1p-14f);
  const Bits value = exponent == 0            ? subnormal
                     : exponent == 0x0f800000 ? magnitude | 0x7f800000
                                              : magnitude + (112u << 23);
  return Vec(value | (half & 0x8000) << 16);
}

// Both round to the nearest, ties to even.
SB_INLINE Bits to_half(Vec value) {
  const Vec size = abs(value);
  const Bits bits = Bits(size), normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(size + 0.5f) - 0x3f000000, beyond = size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  return (size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : beyond) | (Bits(value) >> 16 & 0x8000);
}

SB_INLINE Bits to_bfloat16(Vec value) {
  return value == value ? (Bits(value) + 0x7fff + (Bits(value) >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
}

}  // namespace

PixelMap::PixelMap(const Tensor& tensor, Shape shape) : dtype_(tensor.dtype), channels_(shape.c) {
  const auto take = [&](auto image) { data_ = image.data, pitch_ = image.pitch; };
  if (dtype_ == DType::kFloat16) take(tensor.image<Half>(shape));
  else if (dtype_ == DType::kBFloat16) take(tensor.image<BFloat16>(shape));
  else take(tensor.image<float>(shape));
}

void PixelMap::widen(Range pixels, float* to) const {
  const Index rows = is_dense() ? 1 : pixels.size(), width = pixels.size() / rows * channels_;
  const bool half = dtype_ == DType::kFloat16;
  const uint16_t* from = static_cast<uint16_t*>(data_) + pixels.begin * pitch_;
  for (Index row = 0; row < rows; ++row, from += pitch_, to += width)
    for_vectors(width, [&](Index i, Index lanes) SB_LAMBDA {
      ShortVec stored{};
      std::memcpy(&stored, from + i, 2 * lanes);
      const Bits bits = __builtin_convertvector(stored, Bits);
      store(to + i, half ? from_half(bits) : Vec(bits << 16), lanes);
    });
}

void PixelMap::narrow(Range pixels, const float* from) const {
  const Index rows = is_dense() ? 1 : pixels.size(), width = pixels.size() / rows * channels_;
  const bool half = dtype_ == DType::kFloat16;
  uint16_t* to = static_cast<uint16_t*>(data_) + pixels.begin * pitch_;
  for (Index row = 0; row < rows; ++row, from += width, to += pitch_)
    for_vectors(width, [&](Index i, Index lanes) SB_LAMBDA {
      const Vec value = load(from + i, lanes);
      const ShortVec stored = __builtin_convertvector(half ? to_half(value) : to_bfloat16(value), ShortVec);
      std::memcpy(to + i, &stored, 2 * lanes);
    });
}

}  // namespace sb
