// Where a sliding window, or a deformable one, samples. The CPU and CUDA kernels both take their coordinates from here.
#pragma once

#include <algorithm>

#include "entry_point.h"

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

// How a window moves, whatever its size.
struct Window {
  SB_FIELDS(Index stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x);
};

// A window with its size, checked.
struct WindowAxes {
  WindowAxis y, x;

  WindowAxes(const Window& window, Index rows, Index columns)
      : y{rows, window.stride_y, window.padding_y, window.dilation_y},
        x{columns, window.stride_x, window.padding_x, window.dilation_x} {
    for (const WindowAxis& axis : {y, x})
      require(std::min({axis.kernel, axis.stride, axis.dilation, axis.padding + 1}) >= 1 &&
                  std::max({axis.kernel, axis.stride, axis.dilation, axis.padding}) <= 1 << 24,
              "a kernel size, stride, padding or dilation is out of range");
  }
  Index taps() const { return y.kernel * x.kernel; }
  Shape output(Shape input, Index channels) const {
    const Shape shape{input.n, channels, y.output_size(input.h), x.output_size(input.w)};
    require(input.c > 0 && input.pixels() > 0 && shape.c > 0 && shape.pixels() > 0, "the input or the output is empty");
    return shape;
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
