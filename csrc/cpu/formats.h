// Maps that are stored in fp32, bf16 or 8 bits, and read and written as vectors of floats.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace sb {

// To the nearest, ties to even.
SB_INLINE Bits to_bfloat16(Vec value) {
  return value == value ? (Bits(value) + 0x7fff + (Bits(value) >> 16 & 1)) >> 16 : Bits{} + 0x7fc0;
}

// The first `lanes` of some small unsigned integers.
template <class T>
SB_INLINE Bits load_integers(const T* from, Index lanes) {
#if defined(__AVX512BW__) && !defined(__SANITIZE_ADDRESS__)
  const auto mask = __mmask16((1u << lanes) - 1);
  if constexpr (sizeof(T) == 1) return Bits(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_maskz_loadu_epi8(mask, from)));
  else return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_maskz_loadu_epi16(mask, from)));
#else
  typedef T Stored __attribute__((vector_size(kLanes * sizeof(T))));
  Stored stored{};
  if (lanes == kLanes) std::memcpy(&stored, from, sizeof stored);
  else std::memcpy(&stored, from, lanes * sizeof(T));
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m128i low{};
  std::memcpy(&low, &stored, sizeof stored);
  return Bits(sizeof(T) == 1 ? _mm256_cvtepu8_epi32(low) : _mm256_cvtepu16_epi32(low));
#else
  return __builtin_convertvector(stored, Bits);
#endif
#endif
}

// Each lane must fit a T.
template <class T>
SB_INLINE void store_integers(T* to, Bits bits, Index lanes) {
  typedef T Stored __attribute__((vector_size(kLanes * sizeof(T))));
  Stored stored;
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m128i low = _mm_packus_epi32(_mm256_castsi256_si128(__m256i(bits)), _mm256_extracti128_si256(__m256i(bits), 1));
  if constexpr (sizeof(T) == 1) low = _mm_packus_epi16(low, low);
  std::memcpy(&stored, &low, sizeof stored);
#else
  stored = __builtin_convertvector(bits, Stored);
#endif
  if (lanes == kLanes) return void(std::memcpy(to, &stored, sizeof stored));
#if defined(__AVX512BW__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (sizeof(T) == 1) _mm_mask_storeu_epi8(to, __mmask16((1u << lanes) - 1), __m128i(stored));
  else _mm256_mask_storeu_epi16(to, __mmask16((1u << lanes) - 1), __m256i(stored));
#else
  std::memcpy(to, &stored, lanes * sizeof(T));
#endif
}

// What a vector of 8-bit codes means: value = (code − zero)·step. Other formats ignore it.
struct Encoding {
  Vec step, inverse_step, zero;
};

template <class T>
SB_INLINE Vec decode(const T* from, Index lanes, const Encoding& encoding) {
  if constexpr (std::is_same_v<T, float>) return load(from, lanes);
  else if constexpr (std::is_same_v<T, BFloat16>) return Vec(load_integers(&from->bits, lanes) << 16);
  else return (__builtin_convertvector(IntVec(load_integers(from, lanes)), Vec) - encoding.zero) * encoding.step;
}

// 8 bits saturate, and take a NaN as their lowest code.
template <class T>
SB_INLINE void encode(T* to, Vec value, Index lanes, const Encoding& encoding) {
  if constexpr (std::is_same_v<T, float>) {
    store(to, value, lanes);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(__AVX512BW__) && !defined(__SANITIZE_ADDRESS__)
    if (kHasBFloat16) {
      __m256i bits;
      asm("vcvtneps2bf16 %1, %0" : "=v"(bits) : "v"(value));
      return lanes == kLanes ? _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bits)
                             : _mm256_mask_storeu_epi16(to, __mmask16((1u << lanes) - 1), bits);
    }
#endif
    store_integers(&to->bits, to_bfloat16(value), lanes);
  } else {
    constexpr float kShift = 12582912.0f;  // 1.5·2²³: a sum with it has the rounded integer in its low bits
    Vec code = value * encoding.inverse_step + (encoding.zero + kShift);
    code = code > kShift ? code : splat(kShift);
    code = code < kShift + 255 ? code : splat(kShift + 255);
    store_integers(to, Bits(code) & 255, lanes);
  }
}

// A channels-last map in any of the three formats, or None.
class Map : public Shape {
 public:
  Map() = default;
  // An encoding is each channel's step, and then each one's zero. Without one, 8-bit codes stand for themselves.
  Map(const Tensor& tensor, Shape shape, const Tensor& encoding = {});
  explicit operator bool() const { return data_ != nullptr; }
  DType dtype() const { return dtype_; }
  Index pitch() const { return pitch_; }

  // Calls body(a pointer to the first value, in its own type).
  template <class Body>
  SB_INLINE void with_values(Body body) const {
    if (dtype_ == DType::kUInt8) body(static_cast<uint8_t*>(data_));
    else if (dtype_ == DType::kBFloat16) body(static_cast<BFloat16*>(data_));
    else body(static_cast<float*>(data_));
  }
  SB_INLINE Encoding encoding(Index channel, Index lanes) const {
    if (!steps_) return {splat(1), splat(1), Vec{}};
    const Vec step = load(steps_ + channel, lanes);
    return {step, 1.0f / step, load(zeros_ + channel, lanes)};
  }

  Map channels(Range run) const;
  // As the matrix kernel reads it: a "channel" is 32 bits, so one value, two or four.
  Image<float> words() const;
  // The words of a pixel of zeros.
  void encode_zeros(float* to) const;
  // Between a run of pixels and floats whose pixels lie `pitch` apart.
  void read(Range pixels, float* to, Index pitch) const;
  void write(Range pixels, const float* from, Index pitch) const;
  // The memory of a run of pixels, or of as much of it as exists.
  Range addresses(Range pixels) const;

 private:
  Index value_bytes() const { return dtype_ == DType::kUInt8 ? 1 : dtype_ == DType::kBFloat16 ? 2 : 4; }
  void* data_ = nullptr;
  DType dtype_ = DType::kAbsent;
  Index pitch_ = 0;
  const float *steps_ = nullptr, *zeros_ = nullptr;
};

}  // namespace sb
