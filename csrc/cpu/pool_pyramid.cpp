// A channels-last map, in any format, joined with three successive 5×5 max-pools of itself. Each pool is a pass along
// the rows and one along the columns. Threads take images and vectors of channels.
#include "cpu/formats.h"

namespace sb {
namespace {

constexpr Index kPools = 3, kRadius = 2;

SB_INLINE void pool_line(const Vec* from, Vec* to, Index size, Index step) {
  for (Index i = 0; i < size; ++i) {
    Vec highest = from[i * step];
    SB_UNROLLED_FOR (Index d = 1; d <= kRadius; ++d)
      highest = larger(highest, larger(from[std::max<Index>(0, i - d) * step], from[std::min(size - 1, i + d) * step]));
    to[i * step] = highest;
  }
}

void SB_KERNEL(pool_pyramid_forward, const Tensor& input, const Tensor& result) {
  const Map in(input.required(), input.shape());
  const Map out(result.required(), {in.n, (kPools + 1) * in.c, in.h, in.w});
  const Index vectors = ceil_div(in.c, kLanes), pixels = in.h * in.w;
  parallel_ranges(in.n * vectors, in.pixels() * vectors * 40, [&](Range tasks) {
    const Scratch<Vec> map(pixels, Vec{}), rows(pixels);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index first = task / vectors * pixels, c = task % vectors * kLanes, lanes = std::min(kLanes, in.c - c);
      float* const floats = reinterpret_cast<float*>(map.data());
      in.channels({c, c + lanes}).read({first, first + pixels}, floats, kLanes);
      for (Index level = 0;; ++level) {
        out.channels({level * in.c + c, level * in.c + c + lanes}).write({first, first + pixels}, floats, kLanes);
        if (level == kPools) break;
        for (Index y = 0; y < in.h; ++y) pool_line(map + y * in.w, rows + y * in.w, in.w, 1);
        for (Index x = 0; x < in.w; ++x) pool_line(rows + x, map + x, in.h, in.w);
      }
    }
  });
}

}  // namespace
}  // namespace sb
