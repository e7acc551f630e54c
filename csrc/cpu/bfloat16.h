// For kernels whose maps are all in fp32 or all in bf16, and for the operands of products in bf16.
#pragma once

#include "cpu/formats.h"

namespace sb {

SB_INLINE Vec load(const BFloat16* from, Index lanes = kLanes) { return decode(from, lanes, Encoding{}); }
SB_INLINE void store(BFloat16* to, Vec value, Index lanes = kLanes) { encode(to, value, lanes, Encoding{}); }

SB_INLINE float to_float(float value) { return value; }
SB_INLINE float to_float(BFloat16 value) { return __builtin_bit_cast(float, uint32_t(value.bits) << 16); }
SB_INLINE void put(float* to, float value) { *to = value; }
SB_INLINE void put(BFloat16* to, float value) { store(to, splat(value), 1); }

// Calls body(a value of the type that the tensor must have): BFloat16 if that is its dtype, and otherwise float.
template <class Body>
SB_INLINE void with_type_of(const Tensor& tensor, Body body) {
  if (tensor.dtype == DType::kBFloat16) body(BFloat16{});
  else body(float{});
}

// The tensor as a map in fp32 or bf16.
inline Map float_map(const Tensor& tensor, Shape shape) {
  require(tensor.required().dtype != DType::kUInt8, "a map has the wrong dtype");
  return {tensor, shape};
}

// Lane i of the result is a word of Product::kBFloat16. Only where kHasBFloat16.
// `in_order` holds values 2i and 2i + 1 of `first` followed by `second`; `interleaved` holds lane i of each.
#ifdef __AVX512BW__
SB_INLINE Vec pairs_in_order(Vec first, Vec second) {
  Vec words;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words) : "v"(first), "v"(second));
  return words;
}
SB_INLINE Vec pairs_interleaved(Vec first, Vec second) {
  const IntVec places = lane_numbers() * 0x10001 + (int32_t(kLanes) << 16);
  return Vec(_mm512_permutexvar_epi16(__m512i(places), __m512i(pairs_in_order(first, second))));
}
SB_INLINE Vec add_pair_products(Vec sums, Vec left, Vec right) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
  return sums;
}
#else
SB_INLINE Vec pairs_in_order(Vec, Vec) { __builtin_trap(); }
SB_INLINE Vec pairs_interleaved(Vec, Vec) { __builtin_trap(); }
SB_INLINE Vec add_pair_products(Vec, Vec, Vec) { __builtin_trap(); }
#endif

// Makes each row of words from a row of `columns` floats, for a sum along the rows. Whole vectors are written.
inline void pair_columns(const float* from, Index from_step, Index rows, Index columns, float* to, Index to_step) {
  for (Index r = 0; r < rows; ++r, from += from_step, to += to_step) {
    Index c = 0;
    for (; c + 2 * kLanes <= columns; c += 2 * kLanes)
      store(to + c / 2, pairs_in_order(load(from + c), load(from + c + kLanes)));
    if (const Index left = columns - c)
      store(to + c / 2, pairs_in_order(load(from + c, std::min(left, kLanes)),
                                       left > kLanes ? load(from + c + kLanes, left - kLanes) : Vec{}));
  }
}

// Makes each row of words from two rows of floats, for a sum down the columns. Whole vectors are written, and may
// replace the floats.
inline void pair_rows(const float* from, Index from_step, Index rows, Index columns, float* to, Index to_step) {
  for (Index r = 0; r < rows; r += 2, from += 2 * from_step, to += to_step)
    for_vectors(columns, [&](Index c, Index lanes) SB_LAMBDA {
      store(to + c, pairs_interleaved(load(from + c, lanes), r + 1 < rows ? load(from + from_step + c, lanes) : Vec{}));
    });
}

}  // namespace sb
