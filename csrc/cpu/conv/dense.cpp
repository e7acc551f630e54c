// Dense convolution on the matmul microkernel, channels-last, with no column buffer. Threads take runs of output rows,
// and share out the weights' panels too when there are too few rows.
#include "cpu/pairs.h"
#include "cpu/partial_sums.h"
#include "cpu/pixel_blocks.h"
#include "cpu/stencil.h"

namespace sb {
namespace {

struct Job {
  const Image<float>& input;
  const Stencil& stencil;
  const Epilogue& epilogue;
  const Image<float>& out;
  Right weights;
  Range rows, channels;

  bool scatters() const { return stencil.scatters(); }
  Prefetcher after(Range band) const {
    Prefetcher upcoming;
    if (band.end == rows.end || stencil.taps.empty()) return upcoming;
    const Range next{band.end, std::min(rows.end, band.end + band.size())};
    upcoming.add(input, stencil.fresh_pixels(input, next));
    if (!scatters()) epilogue.expect(upcoming, out, {next.begin * stencil.width, next.end * stencil.width});
    return upcoming;
  }
  Result result(Range band) const { return epilogue.at(out, band.begin * stencil.width, channels.begin); }
  // For a product whose rows are listed, from the start of the output.
  Result listed(const Index* offsets, bool accumulate) const {
    return {out.data + channels.begin, 0, accumulate, nullptr, Activation::kNone, nullptr, 0, offsets};
  }
};

// All the taps in one product, from a padded band. Adjacent taps of a row join into one segment.
void all_taps_at_once(const Job& job) {
  const Stencil& s = job.stencil;
  const Index pixels = std::clamp<Index>(32768 / job.input.c, 96, 480);
  const Index band_rows =
      std::min(job.rows.size(), std::max(Band::rows_for(s, pixels), 2 * (s.reach_y() - s.y_stride)));
  Band band(job.input, s, band_rows);
  Index run = 1;
  const Index taps = Index(s.taps.size());
  while (run < taps && band.pitch() == job.input.c && s.taps[run].dy == s.taps[0].dy &&
         s.taps[run].dx == s.taps[0].dx + run && s.taps[run].index == s.taps[0].index + run)
    ++run;
  const Scratch<Index> segments(taps / run), weight_rows(taps / run), from(band_rows * s.width),
      to(band_rows * s.width);
  for (Index i = 0; i < taps / run; ++i)
    segments[i] = band.tap_offset(s.taps[i * run]), weight_rows[i] = s.taps[i * run].index * job.input.c;
  Right weights = job.weights;
  weights.segments = weight_rows;
  const bool converts_later = job.scatters() && job.epilogue.converter;
  const Index sums_pitch = padded(job.channels.size());
  const Scratch<> sums(converts_later ? band_rows * s.width * sums_pitch : 0);
  const bool is_listed = job.scatters() && !converts_later;
  for_blocks(job.rows, band_rows, [&](Range rows) {
    band.load(rows);
    const Index width = s.width, from_step = s.x_stride * band.pitch(), to_step = s.x_spacing * job.out.pitch;
    for (Index i = 0; i < rows.size(); ++i) {
      const Index source = band.row_offsets()[i], target = is_listed ? s.row_start(job.out, rows.begin + i) : 0;
      for (Index x = 0; x < width; ++x) from[i * width + x] = source + x * from_step;
      if (is_listed)
        for (Index x = 0; x < width; ++x) to[i * width + x] = target + x * to_step;
    }
    Prefetcher upcoming = job.after(rows);
    matmul(rows.size() * width, job.channels.size(), {band.data(), 0, 1, run * job.input.c, from, segments, taps / run},
           weights,
           is_listed        ? job.listed(to, false)
           : converts_later ? Result{sums, sums_pitch}
                            : job.result(rows),
           &upcoming);
    if (converts_later) job.epilogue.convert(s, sums, sums_pitch, rows, job.channels);
  });
}

// One product for each tap, over just the pixels for which it is inside the image. With many channels this costs
// nothing extra, keeps a tap's weights in the first-level cache, and spends no time on padding.
void tap_by_tap(const Job& job) {
  const Stencil& s = job.stencil;
  const Index band_rows = std::min(job.rows.size(), Band::rows_for(s, 400)), to_step = s.x_spacing * job.out.pitch;
  const Scratch<Index> from(band_rows * s.width), to(band_rows * s.width);
  for_blocks(job.rows, band_rows, [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      float* pixel = job.out.data + s.row_start(job.out, row) + job.channels.begin;
      for (Index x = 0; x < s.width; ++x, pixel += to_step)
        for_vectors(job.channels.size(), [&](Index c, Index lanes) SB_LAMBDA {
          store(pixel + c, job.epilogue.bias ? load(job.epilogue.bias + job.channels.begin + c, lanes) : Vec{}, lanes);
        });
    }
    Prefetcher upcoming = job.after(rows);
    for (const Tap& tap : s.taps) {
      const Index first = ceil_div(std::max<Index>(0, -tap.dx), s.x_stride);
      const Index end = std::min(s.width, ceil_div(std::max<Index>(0, job.input.w - tap.dx), s.x_stride));
      const Index from_step = s.x_stride * job.input.pitch;
      Index count = 0;
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Index y = row % s.height * s.y_stride + tap.dy;
        if (y < 0 || y >= job.input.h) continue;
        const Index source = ((row / s.height * job.input.h + y) * job.input.w + tap.dx) * job.input.pitch;
        const Index target = s.row_start(job.out, row);
        for (Index x = first; x < end; ++x, ++count)
          from[count] = source + x * from_step, to[count] = target + x * to_step;
      }
      matmul(count, job.channels.size(), {job.input.data, 0, 1, job.input.c, from},
             job.weights.from_row(tap.index * job.input.c), job.listed(to, true), &upcoming);
    }
    if (!job.scatters()) finish(0, rows.size() * s.width, job.channels.size(), job.result(rows));
  });
}

}  // namespace

Algorithm convolve_dense(const Image<float>& input, const Stencil& s, const Right& weights, const Epilogue& epilogue,
                         const Image<float>& out) {
  const bool is_fp32 = weights.product == Product::kFloat32 && !epilogue.converter;
  if (is_fp32 && convolve_narrow(input, s, weights, epilogue, out)) return kNarrow;
  if (is_fp32 && suits_winograd(input, s, out.c) && convolve_winograd(input, s, weights, epilogue, out))
    return kWinograd;
  const Index rows = input.n * s.height, taps = Index(s.taps.size()), panels = ceil_div(out.c, weights.width);
  const Index threads =
      threads_for(rows * s.width * (taps * input.c + (is_fp32 ? 8 : 24)) * ceil_div(out.c, kLanes) / 2);
  // Every thread reads all of whichever it does not share out: the input, or the weights.
  Index panel_parts = std::min(panels, ceil_div(threads, rows));
  if (panels % threads == 0 && taps * out.c > 2 * input.pixels()) panel_parts = threads;
  const Index row_parts = std::min(rows, std::max<Index>(1, threads / panel_parts));
  parallel_parts(row_parts * panel_parts, [&](Index part) {
    const Range mine = share(panels, panel_parts, part % panel_parts);
    const Job job{input,
                  s,
                  epilogue,
                  out,
                  weights.from_panel(mine.begin),
                  share(rows, row_parts, part / panel_parts),
                  {mine.begin * weights.width, std::min(out.c, mine.end * weights.width)}};
    if (taps == 0 && !is_fp32) epilogue.convert(s, Scratch<>(padded(out.c), 0.0f), 0, job.rows, job.channels);
    else if (taps == 0 || (is_fp32 && taps > 1 && input.c >= 96)) tap_by_tap(job);
    else all_taps_at_once(job);
  });
  return kDirect;
}

namespace {

// The product of the input's transpose and the gradient, summed band by band. Threads take runs of output rows where
// the weights are small beside the maps, and runs of the weights' rows otherwise.
// In bf16 both have only a shape, and the gradient's words come from `pairs`.
void sum_bands(const Image<float>& input, const Stencil& s, const Image<float>& grad, const Map* pairs,
               float* weight_grad) {
  const Index rows = grad.n * grad.h, depth = Index(s.taps.size()) * input.c, panel = panel_width(grad.c);
  const Index threads = threads_for(grad.pixels() * depth * ceil_div(grad.c, kLanes) / 2);
  const Index row_parts = std::clamp<Index>(grad.pixels() / (2 * grad.c), 1, std::min(rows, threads));
  const Index depth_parts = threads / row_parts,
              band_rows = Band::rows_for(s, std::max<Index>(8192 / panel, 2 * s.width));
  const PartialSums sums(weight_grad, depth * grad.c, row_parts);
  parallel_parts(row_parts * depth_parts, [&](Index part) {
    const Range mine = share(depth, depth_parts, part % depth_parts);
    Band band(input, s, band_rows);
    const Scratch<Index> offsets(mine.size());
    for (Index i = mine.begin; i < mine.end; ++i)
      offsets[i - mine.begin] = band.tap_offset(s.taps[i / input.c]) + i % input.c;
    const Scratch<> packed(band_rows * s.width * panel);
    float* const total = sums.of(part / depth_parts) + mine.begin * grad.c;
    for_blocks(share(rows, row_parts, part / depth_parts), band_rows, [&](Range run) {
      band.load(run);
      Prefetcher upcoming;
      const auto expect = [&](const Image<float>& words, const Map* map, Range pixels) {
        if (!map) return upcoming.add(words, pixels);
        upcoming.add(map->addresses(pixels));
        upcoming.add(map->addresses({pixels.begin + words.pixels(), pixels.end + words.pixels()}));
      };
      expect(input, s.source, s.fresh_pixels(input, {run.end, run.end + band_rows}));
      expect(grad, pairs, {run.end * s.width, (run.end + band_rows) * s.width});
      const Index step = s.x_stride * band.pitch(), *const starts = band.row_offsets();
      const bool unbroken = starts[run.size() - 1] - starts[0] == (run.size() - 1) * s.width * step &&
                            s.taps.size() == 1 && s.y_stride == 1;
      const Left left{
          band.data(), 0, step, unbroken ? run.size() * s.width : s.width, offsets, starts, unbroken ? 1 : run.size()};
      for_blocks({0, grad.c}, panel, [&](Range columns) {
        if (pairs) {
          read_pairs(pairs->channels(columns), {run.begin * s.width, run.end * s.width}, packed, panel);
        } else {
          const float* const from = grad.pixel(run.begin * s.width) + columns.begin;
          for (Index pixel = 0; pixel < run.size() * s.width; ++pixel)
            for_vectors(columns.size(), [&](Index c, Index lanes) SB_LAMBDA {
              store(packed + pixel * panel + c, load(from + pixel * grad.pitch + c, lanes));
            });
        }
        const Right right{packed, panel, panel, 0, nullptr, pairs ? Product::kBFloat16 : Product::kFloat32};
        matmul(mine.size(), columns.size(), left, right, {total + columns.begin, grad.c, true}, &upcoming);
      });
    });
  });
  sums.add_up();
}

}  // namespace

Algorithm dense_weight_grad(const Image<float>& input, const Stencil& s, const Image<float>& grad, float* weight_grad) {
  if (suits_winograd(input, s, grad.c) && winograd_weight_grad(input, s, grad, weight_grad)) return kWinograd;
  if (narrow_weight_grad(input, s, grad, weight_grad)) return kNarrow;
  sum_bands(input, s, grad, nullptr, weight_grad);
  return kDirect;
}

Algorithm bfloat16_weight_grad(const Map& input, Stencil s, const Map& grad, float* weight_grad) {
  s.source = &input, s.reads_pairs = true;
  sum_bands(in_pairs(input), s, in_pairs(grad), &grad, weight_grad);
  return kDirect;
}

}  // namespace sb
