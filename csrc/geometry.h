// Where a deformable convolution samples. The CPU and CUDA kernels both take their coordinates from here.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SB_SHARED __host__ __device__ __forceinline__
#else
#define SB_SHARED inline __attribute__((always_inline))
#endif

namespace sb {

// One axis of a sliding window.
struct WindowAxis {
  int64_t kernel, stride, padding, dilation;
  // The input coordinate of a tap before its offset.
  SB_SHARED int64_t origin(int64_t output, int64_t tap) const { return output * stride - padding + tap * dilation; }
  SB_SHARED int64_t reach() const { return dilation * (kernel - 1) + 1; }
  SB_SHARED int64_t output_size(int64_t input) const {
    return input + 2 * padding < reach() ? 0 : (input + 2 * padding - reach()) / stride + 1;
  }
};

// A position between two pixels of an axis. Real is float or a vector of floats; so is all that comes of it.
template <class Real>
struct Neighbours {
  Real lower;     // a whole number from -2 to the axis' size; a neighbour outside the axis counts as zero
  Real fraction;  // the upper neighbour's weight; NaN for a NaN position, which has no neighbour inside
};

// `floor` rounds a Real down. An infinite or huge position has both neighbours outside, and a finite fraction.
template <class Real, class Floor>
SB_SHARED Neighbours<Real> locate(Real position, float size, Floor floor) {
  const Real first = Real{} - 2.0f, last = Real{} + size;
  Real clamped = position < first ? first : position;
  clamped = clamped > last ? last : clamped;
  const Real lower = floor(clamped >= first ? clamped : first);
  return {lower, clamped - lower};
}

}  // namespace sb
