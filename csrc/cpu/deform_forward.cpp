// Deformable convolution, forward; deform_sampler.h has the layout. Depthwise, the samples go straight into the sums,
// and threads take slabs (and runs of pixels, if slabs are few). Otherwise a tile's samples feed the matmul microkernel
// from the cache, and threads take runs of pixels.
#include "cpu/deform_sampler.h"
#include "cpu/matmul.h"

namespace sb {
namespace {

// Calls take(v, vector) for each vector of one sample.
template <int Vectors, class Lanes, class Take>
SB_INLINE void interpolate(const Corners& corners, Index sample, Lanes lanes, Take take) {
  Vec values[Vectors];
  SB_UNROLL for (int corner = 0; corner < 4; ++corner) {
    const float* const from = corners.address(sample, corner);
    const Vec weight = corners.weight(sample, corner);
    SB_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Vec term = weight * load(from + v * kLanes, lanes(v));
      values[v] = corner ? values[v] + term : term;
    }
  }
  SB_UNROLL for (int v = 0; v < Vectors; ++v) take(v, values[v]);
}

// Calls body(corners, part) for each offset group's part of the slab, once its samples are located and filled.
template <class Body>
SB_INLINE void sample_tile(const Deformation& d, Slab& slab, Samples& samples, Index image, Range channels, Range tile, Body body) {
  for_groups(channels, d.offset_group_channels(), [&](Index group, Range part) {
    samples.locate(image, group, tile);
    slab.reach(samples.rows);
    body(Corners(slab, samples, part.begin), part);
  });
}

void forward_depthwise(const Deformation& d, const float* bias, const Flat& out) {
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
        const bool direct = out.c_step == 1;
        const Block target = direct ? Block{out.at(image, first, tile.begin), out.step} : Block{sums, kSlabChannels};
        sample_tile(d, slab, samples, image, channels, tile, [&](const Corners corners, Range part) {
          const float* const filter = filters + part.begin - first;
          with_vectors(part.size(), [&](auto vectors, auto lanes) SB_LAMBDA {
            for (Index p = 0; p < tile.size(); ++p) {
              Vec total[vectors()];
              SB_UNROLL for (int v = 0; v < vectors.value; ++v) total[v] = bias ? load(bias + part.begin + v * kLanes, lanes(v)) : Vec{};
              for (Index t = 0; t < taps; ++t)
                interpolate<vectors()>(corners, t * step + p, lanes, [&](int v, Vec value) SB_LAMBDA {
                  total[v] += value * load(filter + t * kSlabChannels + v * kLanes, lanes(v));
                });
              SB_UNROLL for (int v = 0; v < vectors.value; ++v) store(target.row(p) + part.begin - first + v * kLanes, total[v], lanes(v));
            }
          });
        });
        if (!direct) d.write(out, image, channels, tile, sums, 1, kSlabChannels);
      });
    });
  });
}

void forward_grouped(const Deformation& d, const float* bias, const Image<float>& out) {
  const Index width = d.slab_channels(1), taps = d.taps, step = d.tile_pixels(), outputs = d.group_outputs();
  const Index packed_row = taps * round_up(outputs, panel_width(outputs));
  parallel_ranges(out.pixels(), d.work(), [&](Range run) {
    Samples samples(d);
    Slab slab(d.input, width);
    const Scratch<> packed(width * packed_row), columns(step * taps * width);  // pixel×tap×channel
    const Scratch<Index> segments(taps);
    for (Index t = 0; t < taps; ++t) segments[t] = t * width;
    for_blocks({0, d.input.c}, width, [&](Range channels) {
      const auto weights_of = [&](Range part) { return packed + (part.begin - channels.begin) * packed_row; };
      for_groups(channels, d.weight.c, [&](Index group, Range part) {
        const Flat& w = d.weight;
        pack({w.at(group * outputs, part.begin % w.c, 0), outputs, w.n_step, part.size(), w.c_step, taps, w.step}, weights_of(part));
      });
      for_images(d, run, [&](Index image, Range pixels) {
        slab.reset(&d.input, image, channels);
        for_blocks(pixels, step, [&](Range tile) {
          sample_tile(d, slab, samples, image, channels, tile, [&](const Corners corners, Range part) {
            with_vectors(part.size(), [&](auto vectors, auto lanes) SB_LAMBDA {
              float* to = columns + part.begin - channels.begin;
              for (Index p = 0; p < tile.size(); ++p)
                for (Index t = 0; t < taps; ++t, to += width)
                  interpolate<vectors()>(corners, t * step + p, lanes,
                                         [&](int v, Vec value) SB_LAMBDA { store(to + v * kLanes, value, lanes(v)); });
            });
          });
          for_groups(channels, d.weight.c, [&](Index group, Range part) {
            const float* const first = columns + part.begin - channels.begin;
            const Left left = part.size() == width ? Left{first, taps * width, 1, taps * width}
                                                   : Left{first, taps * width, 1, part.size(), nullptr, segments, taps};
            matmul(tile.size(), outputs, left, Right::packed(weights_of(part), taps * part.size(), outputs),
                   {out.pixel(image * d.pixels + tile.begin) + group * outputs, out.pitch, part.begin % d.weight.c != 0,
                    bias ? bias + group * outputs : nullptr});
          });
        });
      });
    });
  });
}

// The result must be channels-last unless the weights are depthwise.
void deform_forward(const Tensor& input, const Tensor& offset, const Tensor& weight, const Tensor& bias,
                    const Tensor& mask, const Tensor& result, SB_WINDOW_PARAMETERS) {
  const Deformation d(input, offset, weight, mask, SB_WINDOW(weight.shape().h, weight.shape().w));
  if (d.is_depthwise()) forward_depthwise(d, bias.dense(d.output.c), result.required().strided(d.output));
  else forward_grouped(d, bias.dense(d.output.c), result.required().image(d.output));
}
SB_KERNEL(deform_forward);

}  // namespace
}  // namespace sb
