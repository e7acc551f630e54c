// Where a depthwise deformable convolution samples, in the form that its kernels share.
#pragma once

#include "cuda/teams.h"

namespace sb {

struct Pixel {
  Index image, y, x;
};

SB_SHARED Pixel pixel_of(Index index, const Shape& shape) {
  const Index row = index / shape.w;
  return {row / shape.h, row % shape.h, index % shape.w};
}

// A tap's place among four input pixels.
struct Place {
  int top, left;  // from -2 to the input's size
  float down, right, mask;
};

// What a thread needs in order to sample its own channels at a place.
struct alignas(16) Sample {
  float weights[4];  // of top left, top right, bottom left and bottom right: bilinear, times the mask
  Index corner;      // where the top left pixel starts, in elements
  unsigned inside;   // a bit for each of the four
};

struct Floor {
  SB_SHARED float operator()(float value) const { return floorf(value); }
};

struct Sampling {
  Stream stream;
  WindowAxis rows, columns;
  Shape in, out;
  Index taps, groups, pixels;
  AnyMap offset, mask;

  __device__ __forceinline__ Place place(Pixel at, Index group, Index tap) const {
    const Index channel = group * taps + tap;
    const float y = float(rows.origin(at.y, tap / columns.kernel)) + offset.get(at.image, 2 * channel, at.y, at.x);
    const float x =
        float(columns.origin(at.x, tap % columns.kernel)) + offset.get(at.image, 2 * channel + 1, at.y, at.x);
    const Neighbours<float> v = locate(y, float(in.h), Floor()), h = locate(x, float(in.w), Floor());
    return {int(v.lower), int(h.lower), v.fraction, h.fraction, mask ? mask.get(at.image, channel, at.y, at.x) : 1.0f};
  }

  __device__ __forceinline__ Sample sample(const Place& p, Index image, Index pitch) const {
    const unsigned height = in.h, width = in.w;
    const unsigned across = (unsigned(p.left) < width) | (unsigned(p.left + 1) < width) << 1;
    const unsigned inside = (unsigned(p.top) < height ? across : 0) | (unsigned(p.top + 1) < height ? across << 2 : 0);
    const float upper = (1 - p.down) * p.mask, lower = p.down * p.mask;
    return {{upper * (1 - p.right), upper * p.right, lower * (1 - p.right), lower * p.right},
            ((image * in.h + p.top) * in.w + p.left) * pitch,
            inside};
  }
};

// One pack from each of a sample's four pixels. A pixel outside the image is zeros, and is not read.
template <class T, int N>
struct Corners {
  Pack<T, N> packs[4];

  __device__ __forceinline__ Corners(const Image<T>& input, const Sample& sample, const Seat& seat) {
    const unsigned inside = seat.has_channels ? sample.inside : 0;
#pragma unroll
    for (int k = 0; k < 4; ++k)
      packs[k] =
          load<N>(input.data, sample.corner + seat.channel + (k / 2 * input.w + k % 2) * input.pitch, inside >> k & 1);
  }

  __device__ __forceinline__ float blend(const Sample& sample, int i) const {
    const float* w = sample.weights;
    return w[0] * packs[0][i] + w[1] * packs[1][i] + w[2] * packs[2][i] + w[3] * packs[3][i];
  }
};

// What every entry point is told. The channels, the height and the width are the input's.
struct Deformation {
  SB_FIELDS(Stream stream; Index channels, height, width, kernel_y, kernel_x; Window window; Tensor offset, mask);
};

inline Sampling sampling_of(const Deformation& d) {
  require(std::min(d.height, d.width) >= 1 && std::max(d.height, d.width) <= 1 << 24,
          "the input's size is out of range");
  const WindowAxes axes(d.window, d.kernel_y, d.kernel_x);
  const Shape given = d.offset.required().shape();
  const Shape in{given.n, d.channels, d.height, d.width}, out = axes.output(in, d.channels);
  const Index taps = axes.taps(), groups = given.c / (2 * taps);
  require(groups > 0 && d.channels % groups == 0, "the offsets do not fit the input");
  return {d.stream,
          axes.y,
          axes.x,
          in,
          out,
          taps,
          groups,
          out.pixels(),
          AnyMap(d.offset, {out.n, 2 * groups * taps, out.h, out.w}),
          AnyMap(d.mask, {out.n, groups * taps, out.h, out.w})};
}

}  // namespace sb
