// The arguments that ordinary and deformable convolutions share.
#pragma once

#include <algorithm>

#include "binding.h"
#include "geometry.h"

// A window's six integers as a kernel's parameters, and the Window that they make with a kernel size.
#define SB_WINDOW_PARAMETERS \
  Index stride_y, Index stride_x, Index padding_y, Index padding_x, Index dilation_y, Index dilation_x
#define SB_WINDOW(rows, columns) \
  ::sb::Window({rows, stride_y, padding_y, dilation_y}, {columns, stride_x, padding_x, dilation_x})

namespace sb {

struct Window {
  WindowAxis y, x;

  Window(WindowAxis y, WindowAxis x) : y(y), x(x) {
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

// A tensor whose last two axes flatten into one: contiguous or channels-last weights, offsets and masks.
struct Flat : Strided<float> {
  Index step;

  Flat(const Strided<float>& view) : Strided<float>(view), step(w > 1 ? w_step : h > 1 ? h_step : 1) {
    require(!data || h == 1 || w == 1 || h_step == w * w_step, "expected a contiguous or channels-last tensor");
  }
  // The number of elements, which must fill their memory with no gaps.
  Index dense_count() const {
    const Index count = data ? pixels() * c : 0;
    require(!count || (n - 1) * n_step + (c - 1) * c_step + (h * w - 1) * step + 1 == count, "expected a dense tensor");
    return count;
  }
  float* at(Index first, Index second, Index position) const {
    return data + first * n_step + second * c_step + position * step;
  }
};

}  // namespace sb
