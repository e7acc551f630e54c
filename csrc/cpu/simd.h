// Vectors of floats in GCC/Clang vector extensions, as wide as the instruction set being compiled.
#pragma once

#include <algorithm>
#include <cstring>

#include "binding.h"

#ifdef __AVX2__
#include <cpuid.h>
#include <immintrin.h>
#endif

#define SB_INLINE inline __attribute__((always_inline))
#define SB_LAMBDA __attribute__((always_inline))
#define SB_UNROLLED_FOR _Pragma("GCC unroll 32") for

namespace sb {

#if defined(__AVX512F__)
constexpr Index kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Index kLanes = 4, kRegisters = 32;
#else
constexpr Index kLanes = 4, kRegisters = 16;
#endif

#ifdef __AVX2__
enum CpuidRegister { kEax, kEbx, kEcx, kEdx };
// A bit of the processor's extended features.
inline bool has_feature(unsigned subleaf, CpuidRegister where, int bit) {
  unsigned words[4] = {};
  return __get_cpuid_count(7, subleaf, words, words + 1, words + 2, words + 3) && words[where] >> bit & 1;
}
#endif

// Instructions beyond those of the build, which are written in assembly and chosen at run time.
#if defined(__AVX512F__)
inline const bool kHasBFloat16 = has_feature(1, kEax, 5), kHasVnni = has_feature(0, kEcx, 11), kHasPairs = true;
#elif defined(__AVX2__)
inline const bool kHasBFloat16 = false, kHasVnni = has_feature(1, kEax, 4), kHasPairs = true;
#else
constexpr bool kHasBFloat16 = false, kHasVnni = false, kHasPairs = false;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using IntVec = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
// Clang honours the alignment in a typedef, but not in a `using`.
typedef float UnalignedVec __attribute__((vector_size(kLanes * 4), aligned(4)));

constexpr Index padded(Index count) { return round_up(count, kLanes); }

SB_INLINE Vec splat(float value) { return value - Vec{}; }
SB_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
SB_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

template <size_t... I>
SB_INLINE IntVec lane_numbers(std::index_sequence<I...>) {
  return IntVec{int32_t(I)...};
}
SB_INLINE IntVec lane_numbers() { return lane_numbers(std::make_index_sequence<kLanes>()); }

__attribute__((noinline, pure)) inline Vec load_lanes(const float* from, Index count) {
  Vec value{};
  for (int i = 0; i < kLanes; ++i)
    if (i < count) value[i] = from[i];
  return value;
}

__attribute__((noinline)) inline void store_lanes(float* to, Vec value, Index count) {
  for (int i = 0; i < kLanes; ++i)
    if (i < count) to[i] = value[i];
}

// The first `count` lanes, 0 to kLanes. The other lanes read as zero, and their memory is not touched.
SB_INLINE Vec load(const float* from, Index count) {
#if defined(__SANITIZE_ADDRESS__) || !defined(__AVX2__)  // the sanitizer does not see masked accesses
  return count == kLanes ? load(from) : load_lanes(from, count);
#elif defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(__mmask16((1u << count) - 1), from);
#else
  return count == kLanes ? load(from) : Vec(_mm256_maskload_ps(from, __m256i(lane_numbers() < int32_t(count))));
#endif
}

SB_INLINE void store(float* to, Vec value, Index count) {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  _mm512_mask_storeu_ps(to, __mmask16((1u << count) - 1), value);
#elif defined(__SANITIZE_ADDRESS__) || !defined(__AVX2__)
  count == kLanes ? store(to, value) : store_lanes(to, value, count);
#else  // AVX2's masked store is very slow on AMD
  if (count == kLanes) return store(to, value);
  float lanes[kLanes];
  store(lanes, value);
  Index done = 0;
  SB_UNROLLED_FOR (Index piece = kLanes / 2; piece; piece /= 2)
    if (count & piece) std::memcpy(to + done, lanes + done, piece * sizeof(float)), done += piece;
#endif
}

// Calls body(start, lanes) over [0, count), with lanes a compile-time kLanes except at a ragged end.
template <class Body>
SB_INLINE void for_vectors(Index count, Body body) {
  Index start = 0;
  for (; start + kLanes <= count; start += kLanes) body(start, kLanes);
  if (start < count) body(start, count - start);
}

SB_INLINE void copy_floats(float* to, const float* from, Index count) {
  for_vectors(count, [&](Index i, Index lanes) SB_LAMBDA { store(to + i, load(from + i, lanes), lanes); });
}

// Adds a vector to kLanes doubles, for sums too long for fp32.
SB_INLINE void add_wide(double* sums, Vec value) {
  typedef double Wide __attribute__((vector_size(kLanes * 8), aligned(8)));
  *reinterpret_cast<Wide*>(sums) += __builtin_convertvector(value, Wide);
}

SB_INLINE void zero_floats(float* to, Index count) { std::fill_n(to, count, 0.0f); }

// A NaN in `value` comes through both.
SB_INLINE Vec at_least(Vec value, Vec bound) { return bound > value ? bound : value; }
SB_INLINE Vec larger(Vec a, Vec b) { return a != a ? a : at_least(b, a); }  // a NaN wins, as in torch
SB_INLINE Vec at_most(Vec value, Vec bound) { return bound < value ? bound : value; }
SB_INLINE Vec abs(Vec value) { return Vec(IntVec(value) & 0x7fffffff); }

// Lane i of the result is lane Pick(i) of a followed by b.
template <int (*Pick)(int), size_t... I>
SB_INLINE Vec shuffle(Vec a, Vec b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick(I)...);
#else
  return __builtin_shuffle(a, b, IntVec{Pick(I)...});
#endif
}
template <int (*Pick)(int)>
SB_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kLanes>());
}

template <int Distance>
constexpr int pick_partner(int i) {
  return i ^ Distance;
}
// With the lanes in runs of Run: the even runs of a and b in turns, and their odd runs in turns.
template <int Run>
constexpr int pick_even_runs(int i) {
  return i & Run ? kLanes + i - Run : i;
}
template <int Run>
constexpr int pick_odd_runs(int i) {
  return i & Run ? kLanes + i : i + Run;
}

template <int Distance = kLanes / 2>
SB_INLINE float sum_lanes(Vec value) {
  if constexpr (Distance == 0) return value[0];
  else return sum_lanes<Distance / 2>(value + shuffle<pick_partner<Distance>>(value, value));
}

template <int Run = kLanes / 2>
SB_INLINE void transpose(Vec (&rows)[kLanes]) {
  SB_UNROLLED_FOR (int i = 0; i < kLanes; ++i)
    if (!(i & Run)) {
      const Vec a = rows[i], b = rows[i + Run];
      rows[i] = shuffle<pick_even_runs<Run>>(a, b);
      rows[i + Run] = shuffle<pick_odd_runs<Run>>(a, b);
    }
  if constexpr (Run > 1) transpose<Run / 2>(rows);
}

// Lane i of the result is the sum of the lanes of rows[i]. Overwrites the rows.
template <int Run = kLanes / 2>
SB_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
  SB_UNROLLED_FOR (int i = 0; i < Run; ++i)
    rows[i] =
        shuffle<pick_even_runs<Run>>(rows[i], rows[i + Run]) + shuffle<pick_odd_runs<Run>>(rows[i], rows[i + Run]);
  if constexpr (Run > 1) return sum_each<Run / 2>(rows);
  else return rows[0];
}

// Hides an index from the optimiser, which would otherwise give each array it indexes a counter of its own.
template <class T>
SB_INLINE void keep_in_register(T& value) {
  asm("" : "+r"(value));
}

// Calls body(std::integral_constant<int, value>) for a run-time value from 1 to Max.
template <int Max, class Body>
SB_INLINE void with_constant(Index value, Body body) {
  if constexpr (Max > 1) {
    if (value < Max) return with_constant<Max - 1>(value, body);
  }
  body(std::integral_constant<int, Max>());
}

}  // namespace sb
