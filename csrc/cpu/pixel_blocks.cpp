#include "cpu/pixel_blocks.h"

namespace sb {
namespace {

SB_INLINE Vec from_half(Bits half) {
  const Bits magnitude = (half & 0x7fff) << 13, exponent = magnitude & 0x0f800000;
  const Bits subnormal = Bits(Vec(magnitude + (113u << 23)) - 0x1p-14f);
  const Bits value = exponent == 0            ? subnormal
                     : exponent == 0x0f800000 ? magnitude | 0x7f800000
                                              : magnitude + (112u << 23);
  return Vec(value | (half & 0x8000) << 16);
}

// Rounds to the nearest, ties to even.
SB_INLINE Bits to_half(Vec value) {
  const Vec size = abs(value);
  const Bits bits = Bits(size), normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(size + 0.5f) - 0x3f000000, beyond = size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  return (size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : beyond) | (Bits(value) >> 16 & 0x8000);
}

SB_INLINE Vec from_bits(Bits bits, bool half) { return half ? from_half(bits) : Vec(bits << 16); }
SB_INLINE Bits to_bits(Vec value, bool half) { return half ? to_half(value) : to_bfloat16(value); }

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
    for_vectors(width, [&](Index i, Index lanes)
                           SB_LAMBDA { store(to + i, from_bits(load_integers(from + i, lanes), half), lanes); });
}

void PixelMap::narrow(Range pixels, const float* from) const {
  const Index rows = is_dense() ? 1 : pixels.size(), width = pixels.size() / rows * channels_;
  const bool half = dtype_ == DType::kFloat16;
  uint16_t* to = static_cast<uint16_t*>(data_) + pixels.begin * pitch_;
  for (Index row = 0; row < rows; ++row, from += width, to += pitch_)
    for_vectors(width, [&](Index i, Index lanes) SB_LAMBDA {
      if (half) store_integers(to + i, to_half(load(from + i, lanes)), lanes);
      else store_exactly(reinterpret_cast<BFloat16*>(to + i), load(from + i, lanes), lanes);
    });
}

namespace {

// Calls body(data, step). Both halves come as their bits.
template <class Body>
void with_elements(const Tensor& vector, Index channels, Body body) {
  require(vector.rank == 1 && vector.sizes[0] == channels, "expected one value for each channel");
  if (vector.dtype == DType::kFloat32) return body(static_cast<float*>(vector.address), vector.strides[0]);
  if (vector.dtype == DType::kFloat64) return body(static_cast<double*>(vector.address), vector.strides[0]);
  require(vector.dtype == DType::kFloat16 || vector.dtype == DType::kBFloat16, "a tensor has the wrong dtype");
  body(static_cast<uint16_t*>(vector.address), vector.strides[0]);
}

}  // namespace

void read_channels(const Tensor& vector, Index channels, float* to) {
  with_elements(vector, channels, [&](const auto* from, Index step) {
    if constexpr (sizeof(*from) == 2) {
      for_vectors(channels, [&](Index c, Index lanes) SB_LAMBDA {
        Bits bits{};
        for (Index i = 0; i < lanes; ++i) bits[i] = from[(c + i) * step];
        store(to + c, from_bits(bits, vector.dtype == DType::kFloat16), lanes);
      });
    } else {
      for (Index c = 0; c < channels; ++c) to[c] = from[c * step];
    }
  });
}

void write_channels(const Tensor& vector, Index channels, const float* from) {
  with_elements(vector, channels, [&](auto* to, Index step) {
    if constexpr (sizeof(*to) == 2) {
      for_vectors(channels, [&](Index c, Index lanes) SB_LAMBDA {
        const Bits bits = to_bits(load(from + c, lanes), vector.dtype == DType::kFloat16);
        for (Index i = 0; i < lanes; ++i) to[(c + i) * step] = bits[i];
      });
    } else {
      for (Index c = 0; c < channels; ++c) to[c * step] = from[c];
    }
  });
}

}  // namespace sb
