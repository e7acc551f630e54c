// Dense convolution to so few channels that most of each vector would be empty. A run of adjacent output pixels is
// taken as one pixel with all their channels, and the filter as a wider one that holds a shifted copy for each.
#include <atomic>

#include "cpu/pixel_blocks.h"
#include "cpu/stencil.h"

namespace sb {
namespace {

// How many pixels make a run, or 1 if runs would take more multiplications.
Index run_length(const Stencil& s, const Image<float>& out) {
  if (s.taps.empty() || s.y_spacing * s.x_spacing > 1 || out.pitch != out.c || out.pixels() < 1024) return 1;
  Index run = std::max<Index>(1, kLanes / out.c);
  while (s.width % run) --run;
  return s.reach_x() + (run - 1) * s.x_stride <= run * s.taps_across() ? run : 1;
}

// The convolution that gives a whole run at once.
struct Wide {
  const Stencil& narrow;
  const Index run, across;
  Stencil stencil;

  Wide(const Stencil& s, Index run)
      : narrow(s),
        run(run),
        across(s.reach_x() + (run - 1) * s.x_stride),
        stencil{{}, s.y_stride, run * s.x_stride, s.height, s.width / run} {
    for (size_t first = 0; first < s.taps.size(); first += s.taps_across())
      for (Index i = 0; i < across; ++i) stencil.taps.push_back({s.taps[first].dy, s.taps[first].dx + i, taps()});
  }
  Index taps() const { return Index(stencil.taps.size()); }
  Image<float> runs_of(const Image<float>& map) const {
    return {{map.n, run * map.c, map.h, map.w / run}, map.data, run * map.c};
  }
  // Calls body(narrow row, wide row, pixel) for each row of the weights, once for each pixel of a run.
  template <class Body>
  void for_rows(Index channels, Body body) const {
    for (Index t = 0, width = narrow.taps_across(); t < Index(narrow.taps.size()); ++t)
      for (Index pixel = 0; pixel < run; ++pixel) {
        const Index wide_tap = t / width * across + narrow.taps[t].dx - narrow.taps[0].dx + pixel * narrow.x_stride;
        for (Index c = 0; c < channels; ++c) body(narrow.taps[t].index * channels + c, wide_tap * channels + c, pixel);
      }
  }
};

}  // namespace

bool convolve_narrow(const Image<float>& input, const Stencil& s, const Right& weights, const Epilogue& epilogue,
                     const Image<float>& out) {
  const Index run = run_length(s, out);
  if (run == 1 || (run < 4 && input.c > kLanes && suits_winograd(input, s, out.c))) return false;
  const Wide wide(s, run);
  const Scratch<> filters(wide.taps() * input.c * kLanes, 0.0f), bias(kLanes, 0.0f);
  wide.for_rows(input.c, [&](Index row, Index wide_row, Index pixel) {
    copy_floats(filters + wide_row * kLanes + pixel * out.c, weights.from_row(row).data, out.c);
  });
  for (Index pixel = 0; epilogue.bias && pixel < run; ++pixel) copy_floats(bias + pixel * out.c, epilogue.bias, out.c);
  Epilogue early{bias}, late{nullptr, Activation::kNone, epilogue.skip, epilogue.skip_first};
  (epilogue.skip_first ? late : early).activation = epilogue.activation;
  convolve_dense(input, wide.stencil, Right::row_major(filters, kLanes, kLanes), early, wide.runs_of(out));
  // The filter's zeros turn an infinity beside a pixel's window into a NaN.
  std::atomic<bool> sound{true};
  parallel_ranges(out.pixels(), 2 * out.pixels(), [&](Range pixels) {
    const float* const values = out.pixel(pixels.begin);
    IntVec nans{};
    for_vectors(pixels.size() * out.c, [&](Index i, Index lanes) SB_LAMBDA {
      const Vec value = load(values + i, lanes);
      nans |= value != value;
    });
    if (sum_lanes(__builtin_convertvector(nans, Vec))) sound = false;
    finish(pixels.begin, pixels.size(), out.c, late.at(out, 0));
  });
  return sound;
}

bool narrow_weight_grad(const Image<float>& input, const Stencil& s, const Image<float>& grad, float* weight_grad) {
  const Index run = run_length(s, grad);
  if (run == 1) return false;
  const Wide wide(s, run);
  const Scratch<> sums(wide.taps() * input.c * run * grad.c);
  dense_weight_grad(input, wide.stencil, wide.runs_of(grad), sums);
  zero_floats(weight_grad, Index(s.taps.size()) * input.c * grad.c);
  wide.for_rows(input.c, [&](Index row, Index wide_row, Index pixel) {
    for (Index c = 0; c < grad.c; ++c) weight_grad[row * grad.c + c] += sums[(wide_row * run + pixel) * grad.c + c];
  });
  return true;
}

}  // namespace sb
