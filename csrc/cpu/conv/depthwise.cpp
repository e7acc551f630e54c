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

// One row of output. Taps is their number if that is known at compile time, and the filter then stays in registers.
template <int Taps>
void filter_row(const float* from, Index from_step, const Index* offsets, Index taps, const Vec* filters,
                const float* bias, float* to, Index to_step, Index width, Index channels) {
  for_vectors(channels, [&](Index c, Index lanes) SB_LAMBDA {
    const Vec start = bias ? load(bias + c, lanes) : Vec{};
    const Vec* const filter = filters + c / kLanes * taps;
    if constexpr (Taps > 0) {
      Vec weights[Taps];
      const float* origins[Taps];
      SB_UNROLLED_FOR (int t = 0; t < Taps; ++t) weights[t] = filter[t], origins[t] = from + offsets[t] + c;
      float* pixel = to + c;
      for (Index at = 0; at < width * from_step; at += from_step, pixel += to_step) {
        Vec sums[3] = {start};
        keep_in_register(at);
        SB_UNROLLED_FOR (int t = 0; t < Taps; ++t) sums[t % 3] += weights[t] * load(origins[t] + at, lanes);
        store(pixel, sums[0] + sums[1] + sums[2], lanes);
      }
    } else {
      for (Index x = 0; x < width; x += kTogether) {
        const float* pixels[kTogether];
        Vec sums[kTogether];
        SB_UNROLLED_FOR (int i = 0; i < kTogether; ++i)
          pixels[i] = from + std::min(x + i, width - 1) * from_step + c, sums[i] = start;
        for (Index t = 0; t < taps; ++t) {
          SB_UNROLLED_FOR (int i = 0; i < kTogether; ++i) sums[i] += filter[t] * load(pixels[i] + offsets[t], lanes);
        }
        SB_UNROLLED_FOR (int i = 0; i < kTogether; ++i)
          if (x + i < width) store(to + (x + i) * to_step + c, sums[i], lanes);
      }
    }
  });
}

}  // namespace

Algorithm convolve_depthwise(const Image<float>& input, const Stencil& s, const Right& weights,
                             const Epilogue& epilogue, const Image<float>& out) {
  const Index taps = Index(s.taps.size()), width = s.width;
  const Index to_step = epilogue.converter ? padded(out.c) : s.x_spacing * out.pitch;
  // For each vector of channels, its taps side by side.
  const Scratch<Vec> filters(taps * ceil_div(input.c, kLanes));
  for (Index c = 0; c < input.c; c += kLanes)
    for (Index t = 0; t < taps; ++t)
      filters[c / kLanes * taps + t] =
          load(weights.from_panel(c / weights.width).from_row(s.taps[t].index).data + c % weights.width);
  parallel_ranges(input.n * s.height, work_of(input, s), [&](Range mine) {
    const Index most = std::min(mine.size(), band_rows(s, input.c));
    Band band(input, s, most);
    const Scratch<Index> offsets(taps);
    for (Index t = 0; t < taps; ++t) offsets[t] = band.tap_offset(s.taps[t]);
    const Index from_step = s.x_stride * band.pitch();
    const Scratch<> sums(epilogue.converter ? width * to_step : 0, 0.0f);
    for_blocks(mine, most, [&](Range rows) {
      band.load(rows);
      for (Index row = rows.begin; row < rows.end; ++row) {
        const float* const from = band.data() + band.row_offsets()[row - rows.begin];
        float* const to = epilogue.converter ? sums : out.data + s.row_start(out, row);
        if (taps == 9) filter_row<9>(from, from_step, offsets, 9, filters, epilogue.bias, to, to_step, width, out.c);
        else filter_row<0>(from, from_step, offsets, taps, filters, epilogue.bias, to, to_step, width, out.c);
        if (epilogue.converter) epilogue.convert(s, sums, to_step, {row, row + 1}, {0, out.c});
        else finish(0, width, out.c, epilogue.at(out, row * width));
      }
    });
  });
  return kDepthwise;
}

Algorithm depthwise_weight_grad(const Image<float>& input, const Stencil& s, const Image<float>& grad,
                                float* weight_grad, const Map* grad_source) {
  constexpr int kTaps = 9;
  const Index taps = Index(s.taps.size()), rows = grad.n * grad.h,
              parts = std::min(rows, threads_for(work_of(input, s)));
  const PartialSums totals(weight_grad, taps * input.c, parts);
  parallel_parts(parts, [&](Index part) {
    const Index most = std::min(ceil_div(rows, parts), band_rows(s, input.c));
    Band band(input, s, most);
    const Index step = s.x_stride * band.pitch();
    const Scratch<> widened(grad_source ? most * s.width * grad.pitch : 0);
    for_blocks(share(rows, parts, part), most, [&](Range run) {
      band.load(run);
      if (grad_source) grad_source->read({run.begin * s.width, run.end * s.width}, widened, grad.pitch);
      const float* const grads = grad_source ? widened : grad.pixel(run.begin * s.width);
      for_blocks({0, taps}, kTaps, [&](Range some) SB_LAMBDA {
        const float* origins[kTaps];
        for (int t = 0; t < kTaps; ++t)
          origins[t] = band.data() + band.tap_offset(s.taps[std::min(some.begin + t, taps - 1)]);
        for (Index row = run.begin; row < run.end; ++row)
          for_vectors(input.c, [&](Index c, Index lanes) SB_LAMBDA {
            Vec sums[kTaps] = {};
            const float* g = grads + (row - run.begin) * s.width * grad.pitch + c;
            for (Index x = 0, at = band.row_offsets()[row - run.begin] + c; x < s.width;
                 ++x, at += step, g += grad.pitch) {
              keep_in_register(at);
              const Vec factor = load(g, lanes);
              SB_UNROLLED_FOR (int t = 0; t < kTaps; ++t) sums[t] += factor * load(origins[t] + at, lanes);
            }
            float* const total = totals.of(part) + some.begin * input.c + c;
            SB_UNROLLED_FOR (int t = 0; t < kTaps; ++t)
              if (t < some.size()) store(total + t * input.c, load(total + t * input.c, lanes) + sums[t], lanes);
          });
      });
    });
  });
  totals.add_up();
  return kDepthwise;
}

}  // namespace sb
