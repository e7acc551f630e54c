// Deformable convolution, forward; sampler.h has the layout. Depthwise, the samples go straight into the sums,
// and threads take slabs (and runs of pixels, if slabs are few). Otherwise a tile's samples feed the matmul microkernel
// from the cache, and threads take runs of pixels, or slabs where the weights outweigh the maps.
#include "cpu/deform_conv/sampler.h"
#include "cpu/matmul.h"
#include "cpu/partial_sums.h"

namespace sb {
namespace {

// Calls take(v, value) for each value of one sample.
template <class Channels, class Take>
SB_INLINE void interpolate(const Corners& corners, Index sample, Channels span, Take take) {
  typename Channels::Value values[span.count];
  SB_UNROLLED_FOR (int corner = 0; corner < 4; ++corner) {
    const float* const from = corners.address(sample, corner);
    const float weight = corners.weight(sample, corner);
    SB_UNROLLED_FOR (int v = 0; v < span.count; ++v)
      values[v] = corner ? values[v] + weight * span.get(from, v) : weight * span.get(from, v);
  }
  SB_UNROLLED_FOR (int v = 0; v < span.count; ++v) take(v, values[v]);
}

// Calls body(corners, part) for each offset group's part of the slab, once its samples are located and filled.
template <class Body>
SB_INLINE void sample_tile(const Deformation& d, Slab& slab, Samples& samples, Index image, Range channels, Range tile,
                           Body body) {
  for_groups(channels, d.offset_group_channels(), [&](Index group, Range part) {
    samples.locate(image, group, tile);
    slab.reach(samples.rows);
    body(Corners(slab, samples, part.begin), part);
  });
}

void forward_depthwise(const Deformation& d, const float* bias, const FlatValues& out) {
  const Index threads = threads_for(d.work()), width = d.slab_channels(threads), slabs = ceil_div(d.input.c, width);
  const Index taps = d.taps, step = d.tile_pixels(), batch_pixels = d.input.n * d.pixels;
  // The work is a line of (image, slab, pixel), cut evenly.
  parallel_parts(threads, [&](Index thread) {
    Samples samples(d);
    Slab slab(d.input, width);
    const Scratch<> filters(taps * kSlabChannels), sums(step * kSlabChannels);
    for_images(d, share(slabs * batch_pixels, threads, thread), [&](Index task, Range pixels) {
      const Index image = task / slabs, first = task % slabs * width;
      const Range channels{first, std::min(d.input.c, first + width)};
      load_filters(d, channels, filters);
      slab.reset(&d.input, image, channels);
      for_blocks(pixels, step, [&](Range tile) {
        const bool direct = out.c_step == 1 && !out.data.is_bfloat16;
        const Block target = direct ? Block{static_cast<float*>(out.at(image, first, tile.begin).address), out.step}
                                    : Block{sums, kSlabChannels};
        sample_tile(d, slab, samples, image, channels, tile, [&](const Corners corners, Range part) {
          const float* const filter = filters + part.begin - first;
          with_span(part.size(), [&](auto span) SB_LAMBDA {
            using Value = typename decltype(span)::Value;
            for (Index p = 0; p < tile.size(); ++p) {
              Value total[span.count];
              SB_UNROLLED_FOR (int v = 0; v < span.count; ++v)
                total[v] = bias ? span.get(bias + part.begin, v) : Value{};
              for (Index t = 0; t < taps; ++t)
                interpolate(corners, t * step + p, span, [&](int v, Value value) SB_LAMBDA {
                  total[v] += value * span.get(filter + t * kSlabChannels, v);
                });
              SB_UNROLLED_FOR (int v = 0; v < span.count; ++v)
                span.put(target.row(p) + part.begin - first, v, total[v]);
            }
          });
        });
        if (!direct) d.write(out, image, channels, tile, sums, 1, kSlabChannels);
      });
    });
  });
}

void forward_grouped(const Deformation& d, const float* bias, const Map& map) {
  const Index width = d.slab_channels(1), taps = d.taps, step = d.tile_pixels(), outputs = d.group_outputs();
  const Index packed_row = taps * round_up(outputs, panel_width(outputs));
  const Index threads = std::min(map.pixels(), threads_for(d.work())), slabs = ceil_div(d.input.c, width);
  // A result in bf16 is rounded once: tile by tile if one slab gives the whole sums, and otherwise at the end.
  const bool is_narrow = map.dtype() == DType::kBFloat16, in_tiles = is_narrow && slabs == 1;
  const Scratch<> whole_sums(is_narrow && !in_tiles ? map.pixels() * map.c : 0);
  const Image<float> out = is_narrow ? Image<float>{map, whole_sums, map.c} : map.words();
  const bool by_slab = !in_tiles && d.divides_by_slab(threads) && out.pitch == out.c;
  const PartialSums sums(out.data, by_slab ? out.pixels() * out.c : 0, by_slab ? threads : 1);
  parallel_parts(threads, [&](Index thread) {
    const Range run = by_slab ? Range{0, out.pixels()} : share(out.pixels(), threads, thread);
    const Range mine = by_slab ? share(slabs, threads, thread) : Range{0, slabs};
    float* const result = sums.of(by_slab ? thread : 0);
    Samples samples(d);
    Slab slab(d.input, width);
    const Scratch<> packed(width * packed_row), columns(step * taps * width);  // pixel×tap×channel
    const Scratch<> tile_sums(in_tiles ? step * out.c : 0);
    const Scratch<Index> segments(taps);
    for (Index t = 0; t < taps; ++t) segments[t] = t * width;
    for_blocks({mine.begin * width, std::min(d.input.c, mine.end * width)}, width, [&](Range channels) {
      std::vector<Right> rights;  // for each group in the slab
      const auto weights_of = [&](Range part) { return packed + (part.begin - channels.begin) * packed_row; };
      for_groups(channels, d.weight.c, [&](Index group, Range part) {
        const Flat& w = d.weight;
        const Weights weights{
            w.at(group * outputs, part.begin % w.c, 0), outputs, w.n_step, part.size(), w.c_step, taps, w.step};
        rights.push_back(pack_rounded(weights, part.size() == width ? d.product : Product::kFloat32, weights_of(part)));
      });
      for_images(d, run, [&](Index image, Range pixels) {
        slab.reset(&d.input, image, channels);
        for_blocks(pixels, step, [&](Range tile) {
          sample_tile(d, slab, samples, image, channels, tile, [&](const Corners corners, Range part) {
            with_span(part.size(), [&](auto span) SB_LAMBDA {
              float* to = columns + part.begin - channels.begin;
              for (Index p = 0; p < tile.size(); ++p)
                for (Index t = 0; t < taps; ++t, to += width)
                  interpolate(corners, t * step + p, span,
                              [&](int v, auto value) SB_LAMBDA { span.put(to, v, value); });
            });
          });
          const Range place{image * d.pixels + tile.begin, image * d.pixels + tile.end};
          const Block target = in_tiles ? Block{tile_sums, out.c} : Block{result + place.begin * out.pitch, out.pitch};
          for_groups(channels, d.weight.c, [&](Index group, Range part) {
            float* const first = columns + part.begin - channels.begin;
            const Right& right = rights[group - channels.begin / d.weight.c];
            const Result to{target.data + group * outputs, target.pitch, part.begin % d.weight.c != 0,
                            bias ? bias + group * outputs : nullptr};
            if (part.size() == width)
              multiply_rounded(tile.size(), outputs, {first, taps * width}, taps * width, right, to);
            else
              matmul(tile.size(), outputs, {first, taps * width, 1, part.size(), nullptr, segments, taps}, right, to);
          });
          if (in_tiles) map.write(place, tile_sums, out.c);
        });
      });
    });
  });
  sums.add_up();
  if (is_narrow && !in_tiles)
    parallel_ranges(map.pixels(), map.pixels() * map.c / 4, [&](Range pixels) {
      for_blocks(pixels, step, [&](Range tile) { map.write(tile, out.pixel(tile.begin), out.pitch); });
    });
}

// The result must be channels-last unless the weights are depthwise.
void SB_KERNEL(deform_forward, const Tensor& input, const Tensor& offset, const Tensor& weight, const Tensor& bias,
               const Tensor& mask, const Tensor& result, const Window& window) {
  const Deformation d(input, offset, weight, mask, window);
  if (d.is_depthwise()) forward_depthwise(d, bias.dense(d.output.c), StridedValues(result.required(), d.output));
  else forward_grouped(d, bias.dense(d.output.c), float_map(result, d.output));
}

}  // namespace
}  // namespace sb
