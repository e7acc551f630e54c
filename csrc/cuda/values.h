// Loads and stores. Memory holds fp32, fp16 or bf16; registers hold fp32.
#pragma once

#include <cuda/launch.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "geometry.h"

namespace sb {

SB_SHARED float widen(float value) { return value; }
SB_SHARED float widen(Half value) { return __half2float(__half_raw{value.bits}); }
SB_SHARED float widen(BFloat16 value) { return __bfloat162float(__nv_bfloat16_raw{value.bits}); }

SB_SHARED void narrow(float value, float& to) { to = value; }
SB_SHARED void narrow(float value, Half& to) { to.bits = __half_raw(__float2half_rn(value)).x; }
SB_SHARED void narrow(float value, BFloat16& to) { to.bits = __nv_bfloat16_raw(__float2bfloat16_rn(value)).x; }

// N neighbouring channels, moved 16 bytes at a time if they fill that much.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
  SB_SHARED float operator[](int i) const { return widen(values[i]); }
};

// Zeros unless `present`, and then nothing is read.
template <int N, class T>
__device__ __forceinline__ Pack<T, N> load(const T* data, Index index, bool present = true) {
  using Word = std::conditional_t<N == 1, T, uint4>;
  Word words[sizeof(Pack<T, N>) / sizeof(Word)] = {};
  if (present) {
#pragma unroll
    for (unsigned i = 0; i < sizeof words / sizeof(Word); ++i)
      words[i] = reinterpret_cast<const Word*>(data + index)[i];
  }
  Pack<T, N> pack;
  memcpy(&pack, words, sizeof pack);
  return pack;
}

template <int N, class T>
__device__ __forceinline__ void store(T* data, Index index, const float (&values)[N]) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) narrow(values[i], pack.values[i]);
  *reinterpret_cast<Pack<T, N>*>(data + index) = pack;
}

// Calls `function` with a value of the type that `dtype` names.
template <class Function>
void with_type(DType dtype, Function function) {
  if (dtype == DType::kFloat16) function(Half{});
  else if (dtype == DType::kBFloat16) function(BFloat16{});
  else function(float{});
}

// Offsets, masks and their gradients: any layout, and a dtype chosen at run time, since each value serves many
// channels.
class AnyMap {
 public:
  AnyMap(const Tensor& tensor, Shape expected) : dtype_(tensor.dtype) {
    with_type(dtype_, [&](auto value) {
      const auto map = tensor.strided<decltype(value)>(expected);
      data_ = map.data, n_step_ = map.n_step, c_step_ = map.c_step, h_step_ = map.h_step, w_step_ = map.w_step;
    });
  }

  SB_SHARED explicit operator bool() const { return data_ != nullptr; }

  SB_SHARED float get(Index image, Index channel, Index y, Index x) const {
    const Index at = index(image, channel, y, x);
    if (dtype_ == DType::kFloat16) return widen(static_cast<const Half*>(data_)[at]);
    if (dtype_ == DType::kBFloat16) return widen(static_cast<const BFloat16*>(data_)[at]);
    return static_cast<const float*>(data_)[at];
  }

  SB_SHARED void set(Index image, Index channel, Index y, Index x, float value) const {
    const Index at = index(image, channel, y, x);
    if (dtype_ == DType::kFloat16) narrow(value, static_cast<Half*>(data_)[at]);
    else if (dtype_ == DType::kBFloat16) narrow(value, static_cast<BFloat16*>(data_)[at]);
    else static_cast<float*>(data_)[at] = value;
  }

 private:
  SB_SHARED Index index(Index image, Index channel, Index y, Index x) const {
    return image * n_step_ + channel * c_step_ + y * h_step_ + x * w_step_;
  }

  DType dtype_;
  void* data_;
  Index n_step_, c_step_, h_step_, w_step_;
};

}  // namespace sb
