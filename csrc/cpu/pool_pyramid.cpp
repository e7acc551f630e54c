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

// Also carries along the pixel that each value came from. As in torch, the first of equal values wins, or the last NaN.
SB_INLINE void trace_line(const Vec* from, const IntVec* origins, Vec* to, IntVec* winners, Index size, Index step) {
  for (Index i = 0; i < size; ++i) {
    const Index first = std::max<Index>(0, i - kRadius), last = std::min(size - 1, i + kRadius);
    Vec highest = from[first * step];
    IntVec winner = origins[first * step];
    for (Index at = (first + 1) * step; at <= last * step; at += step) {
      const Vec value = from[at];
      winner = value > highest ? origins[at] : winner, winner = value != value ? origins[at] : winner;
      highest = larger(value, highest);
    }
    to[i * step] = highest, winners[i * step] = winner;
  }
}

// Pools again, and adds each level's gradient to the input's pixel that its value came from.
void SB_KERNEL(pool_pyramid_backward, const Tensor& input, const Tensor& grad_output, const Tensor& grad_input) {
  const Map in(input.required(), input.shape()), out(grad_input.required(), in);
  const Map grad(grad_output.required(), {in.n, (kPools + 1) * in.c, in.h, in.w});
  const Index vectors = ceil_div(in.c, kLanes), pixels = in.h * in.w;
  require(pixels * kLanes <= INT32_MAX, "the map is too large");
  parallel_ranges(in.n * vectors, in.pixels() * vectors * 200, [&](Range tasks) {
    const Scratch<Vec> map(pixels, Vec{}), rows(pixels);
    const Scratch<IntVec> origins(pixels), row_origins(pixels);
    const Scratch<> sums(pixels * kLanes), level_grad(pixels * kLanes);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index c = task % vectors * kLanes, lanes = std::min(kLanes, in.c - c);
      const Range image{task / vectors * pixels, (task / vectors + 1) * pixels};
      in.channels({c, c + lanes}).read(image, reinterpret_cast<float*>(map.data()), kLanes);
      grad.channels({c, c + lanes}).read(image, sums, kLanes);
      for (Index p = 0; p < pixels; ++p) origins[p] = lane_numbers() + int32_t(p * kLanes);
      for (Index level = 1; level <= kPools; ++level) {
        for (Index at = 0; at < pixels; at += in.w)
          trace_line(map + at, origins + at, rows + at, row_origins + at, in.w, 1);
        for (Index x = 0; x < in.w; ++x) trace_line(rows + x, row_origins + x, map + x, origins + x, in.h, in.w);
        grad.channels({level * in.c + c, level * in.c + c + lanes}).read(image, level_grad, kLanes);
        for (Index p = 0; p < pixels; ++p)
          for (Index i = 0; i < lanes; ++i) sums[origins[p][i]] += level_grad[p * kLanes + i];
      }
      out.channels({c, c + lanes}).write(image, sums, kLanes);
    }
  });
}

}  // namespace
}  // namespace sb
