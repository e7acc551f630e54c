// Max-pooling of a channels-last map, without the places of the maxima. Threads take runs of output rows.
#include "cpu/parallel.h"
#include "geometry.h"

namespace sb {
namespace {

// The part of the input under one window.
Range covered(WindowAxis axis, Index position, Index size) {
  const Index first = axis.origin(position, 0);
  return {std::max<Index>(0, first), std::min(size, first + axis.kernel)};
}

// The result's size says whether a last window may overhang, as with torch's ceil_mode.
void SB_KERNEL(max_pool_forward, const Tensor& input, const Tensor& result, Index rows, Index columns,
               const Window& window) {
  const auto in = input.image();
  const WindowAxes axes(window, rows, columns);
  const auto out = result.image({in.n, in.c, result.shape().h, result.shape().w});
  require(window.dilation_y == 1 && window.dilation_x == 1, "expected no dilation");
  for (const Index y : {Index(0), out.h - 1}) require(covered(axes.y, y, in.h).size() > 0, "a window is empty");
  for (const Index x : {Index(0), out.w - 1}) require(covered(axes.x, x, in.w).size() > 0, "a window is empty");
  const Index pitch = padded(in.c),
              work = out.pixels() * ceil_div(in.c, kLanes) * (rows * window.stride_x + columns) * 2;
  parallel_ranges(out.n * out.h, work, [&](Range mine) {
    const Scratch<> line(in.w * pitch);
    for (Index row = mine.begin; row < mine.end; ++row) {
      const Range down = covered(axes.y, row % out.h, in.h);
      for (Index x = 0; x < in.w; ++x) {
        const float* const top = in.at(row / out.h, down.begin, x);
        for_vectors(in.c, [&](Index c, Index lanes) SB_LAMBDA {
          Vec highest = load(top + c, lanes);
          for (Index y = 1; y < down.size(); ++y) highest = larger(highest, load(top + y * in.w * in.pitch + c, lanes));
          store(line + x * pitch + c, highest);
        });
      }
      for (Index x = 0; x < out.w; ++x) {
        const Range across = covered(axes.x, x, in.w);
        for_vectors(in.c, [&](Index c, Index lanes) SB_LAMBDA {
          Vec highest = load(line + across.begin * pitch + c);
          for (Index i = across.begin + 1; i < across.end; ++i) highest = larger(highest, load(line + i * pitch + c));
          store(out.pixel(row * out.w + x) + c, highest, lanes);
        });
      }
    }
  });
}

}  // namespace
}  // namespace sb
