// Depthwise convolution, channels-last: vectors along the channels, on padded bands. Threads take runs of output rows.
#include "cpu/partial_sums.h"
#include "cpu/pixel_blocks.h"
#include "cpu/stencil.h"

namespace sb {
namespace {

constexpr int kTogether = 8;  // independent sums in flight

Index band_rows(const Stencil& s, Index channels) {
  return std::max(2 * s.reach_y(), Band::rows_for(s, 16384 / channels));
}

Index work_of(const Image<float>& input, const Stencil& s) {
  return input.n * s.height * s.width * Index(s.taps.size() + 4) * ceil_div(input.c, kLanes);
}

}  // namespace

void convolve_depthwise(const Image<float>& input, const Stencil& s, const Right& weights, const Epilogue& epilogue,
                        const Image<float>& out) {
  const Index taps = Index(s.taps.size()), to_step = s.x_spacing * out.pitch;
  parallel_ranges(input.n * s.height, work_of(input, s), [&](Range mine) {
    const Index most = std::min(mine.size(), band_rows(s, input.c));
    Band band(input, s, most);
    const Scratch<Index> offsets(taps), weight_offsets(taps);
    for (Index t = 0; t < taps; ++t) offsets[t] = band.tap_offset(s.taps[t]), weight_offsets[t] = s.taps[t].index * weights.step;
    const Index from_step = s.x_stride * band.pitch(), width = s.width;
    for_blocks(mine, most, [&](Range rows) {
      band.load(rows);
      for (Index row = rows.begin; row < rows.end; ++row) {
        const float* const from = band.data() + band.row_offsets()[row - rows.begin];
        float* const to = out.data + s.row_start(out, row);
        for_blocks({0, width}, kTogether, [&](Range run) SB_LAMBDA {
          const float* pixels[kTogether];
          SB_UNROLL for (int i = 0; i < kTogether; ++i) pixels[i] = from + std::min(run.begin + i, width - 1) * from_step;
          for_blocks({0, input.c}, weights.width, [&](Range panel) SB_LAMBDA {
            const float* const filters = weights.from_panel(panel.begin / weights.width).data;
            for_vectors(panel.size(), [&](Index column, Index lanes) SB_LAMBDA {
              const Index c = panel.begin + column;
              Vec sums[kTogether];
              SB_UNROLL for (Vec& sum : sums) sum = epilogue.bias ? load(epilogue.bias + c, lanes) : Vec{};
              for (Index t = 0; t < taps; ++t) {
                const Vec weight = load(filters + weight_offsets[t] + column);
                const Index offset = offsets[t] + c;
                SB_UNROLL for (int i = 0; i < kTogether; ++i) sums[i] += weight * load(pixels[i] + offset, lanes);
              }
              SB_UNROLL for (int i = 0; i < kTogether; ++i)
                if (i < run.size()) store(to + (run.begin + i) * to_step + c, sums[i], lanes);
            });
          });
          finish(0, run.size(), out.c, epilogue.at(out, row * width + run.begin));
        });
      }
    });
  });
}

void depthwise_weight_grad(const Image<float>& input, const Stencil& s, const Image<float>& grad, float* weight_grad) {
  constexpr int kTaps = 9;
  const Index taps = Index(s.taps.size()), rows = grad.n * grad.h, parts = std::min(rows, threads_for(work_of(input, s)));
  const PartialSums totals(weight_grad, taps * input.c, parts);
  parallel_parts(parts, [&](Index part) {
    const Index most = std::min(ceil_div(rows, parts), band_rows(s, input.c));
    Band band(input, s, most);
    const Index step = s.x_stride * band.pitch();
    for_blocks(share(rows, parts, part), most, [&](Range run) {
      band.load(run);
      for_blocks({0, taps}, kTaps, [&](Range some) SB_LAMBDA {
        const float* origins[kTaps];
        for (int t = 0; t < kTaps; ++t) origins[t] = band.data() + band.tap_offset(s.taps[std::min(some.begin + t, taps - 1)]);
        for (Index row = run.begin; row < run.end; ++row)
          for_vectors(input.c, [&](Index c, Index lanes) SB_LAMBDA {
            Vec sums[kTaps] = {};
            const float* g = grad.pixel(row * s.width) + c;
            for (Index x = 0, at = band.row_offsets()[row - run.begin] + c; x < s.width; ++x, at += step, g += grad.pitch) {
              const Vec factor = load(g, lanes);
              SB_UNROLL for (int t = 0; t < kTaps; ++t) sums[t] += factor * load(origins[t] + at, lanes);
            }
            float* const total = totals.of(part) + some.begin * input.c + c;
            SB_UNROLL for (int t = 0; t < kTaps; ++t)
              if (t < some.size()) store(total + t * input.c, load(total + t * input.c, lanes) + sums[t], lanes);
          });
      });
    });
  });
  totals.add_up();
}

}  // namespace sb
