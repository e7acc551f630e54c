// Max-pooling of a channels-last map in any format, without the places of the maxima. Threads take runs of output rows.
#include "cpu/formats.h"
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
  const Map in(input.required(), input.shape());
  const WindowAxes axes(window, rows, columns);
  const Map out(result, {in.n, in.c, result.shape().h, result.shape().w});
  require(window.dilation_y == 1 && window.dilation_x == 1, "expected no dilation");
  for (const Index y : {Index(0), out.h - 1}) require(covered(axes.y, y, in.h).size() > 0, "a window is empty");
  for (const Index x : {Index(0), out.w - 1}) require(covered(axes.x, x, in.w).size() > 0, "a window is empty");
  const Index pitch = padded(in.c),
              work = out.pixels() * ceil_div(in.c, kLanes) * (rows * window.stride_x + columns) * 2;
  parallel_ranges(out.n * out.h, work, [&](Range mine) {
    const Scratch<> line(in.w * pitch), maxima(out.w * pitch);
    for (Index row = mine.begin; row < mine.end; ++row) {
      const Range down = covered(axes.y, row % out.h, in.h);
      in.with_values([&, step = in.pitch(), codes = in.encoding(0, 0)](const auto* values) SB_LAMBDA {
        for (Index x = 0; x < in.w; ++x) {
          const auto* const top = values + ((row / out.h * in.h + down.begin) * in.w + x) * step;
          for_vectors(in.c, [&](Index c, Index lanes) SB_LAMBDA {
            Vec highest = decode(top + c, lanes, codes);
            for (Index y = 1; y < down.size(); ++y)
              highest = larger(highest, decode(top + y * in.w * step + c, lanes, codes));
            store(line + x * pitch + c, highest);
          });
        }
      });
      for (Index x = 0; x < out.w; ++x) {
        const Range across = covered(axes.x, x, in.w);
        for (Index c = 0; c < in.c; c += kLanes) {
          Vec highest = load(line + across.begin * pitch + c);
          for (Index i = across.begin + 1; i < across.end; ++i) highest = larger(highest, load(line + i * pitch + c));
          store(maxima + x * pitch + c, highest);
        }
      }
      out.write({row * out.w, (row + 1) * out.w}, maxima, pitch);
    }
  });
}

}  // namespace
}  // namespace sb
