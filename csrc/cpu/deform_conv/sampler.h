// What the deformable convolution's forward and backward kernels share.
//
// Work goes slab by slab: a slab is a run of at most kSlabChannels channels of one image, copied channels-last with a
// border of zeros, so that a sample is one index and four weights, with no edge tests. Within a slab it goes tile by
// tile of output pixels: the samples of a tile and an offset group are located once, with vectors along the pixels,
// and then swept with vectors along the channels. Maps may be in bf16; slabs and tiles are in fp32.
#pragma once

#include "cpu/filters.h"
#include "cpu/pixel_blocks.h"
#include "cpu/reformat.h"
#include "cpu/rounded_products.h"

namespace sb {

constexpr int kSlabVectors = 4;
constexpr Index kSlabChannels = kSlabVectors * kLanes;

// As Flat, for a map in fp32 or bf16.
struct FlatValues : StridedValues {
  Index step;

  FlatValues(const StridedValues& view) : StridedValues(view), step(flat_step(view)) {}
  FlatValues(const Flat& flat) : FlatValues(StridedValues(flat)) {}
  Values at(Index image, Index channel, Index pixel) const {
    return data + (image * n_step + channel * c_step + pixel * step);
  }
};

// The checked arguments.
struct Deformation {
  StridedValues input;
  Product product;  // with weights that are not depthwise
  Flat weight;
  WindowAxes window;
  Shape output;
  Index taps, pixels, offset_groups;
  FlatValues offset, mask;

  Deformation(const Tensor& input, const Tensor& offset, const Tensor& weight, const Tensor& mask,
              const Window& window);
  bool is_depthwise() const { return weight.c == 1 && weight.n == input.c; }
  Index group_outputs() const { return weight.n / (input.c / weight.c); }
  Index offset_group_channels() const { return input.c / offset_groups; }
  Index tile_pixels() const { return is_depthwise() ? 16 : 96; }
  Index work() const;
  // True for dense weights that outweigh the maps. Threads then take slabs, so that only one reads each weight.
  bool divides_by_slab(Index threads) const {
    return weight.c == input.c && input.c >= threads * kSlabChannels && input.n * pixels < weight.n;
  }
  // The widest slabs, up to the limit, of which the batch has `wanted` or more.
  Index slab_channels(Index wanted) const;
  // Copies a run of channels and pixels of an output-sized tensor to or from a buffer with the given steps.
  static void read(const FlatValues& from, Index image, Range channels, Range pixels, float* to, Index channel_step,
                   Index pixel_step);
  static void write(const FlatValues& to, Index image, Range channels, Range pixels, const float* from,
                    Index channel_step, Index pixel_step);
};

// A run of channels as Count values in registers: whole vectors, vectors of which the last is partly used, or scalars.
template <int Count, class T, bool Whole = true>
struct Span {
  using Value = T;
  static constexpr int count = Count;
  static constexpr bool scalar = std::is_same_v<T, float>;
  Index last_lanes = kLanes;

  SB_INLINE T get(const float* from, int i) const {
    if constexpr (scalar) return from[i];
    else return load(from + i * kLanes, Whole || i < Count - 1 ? kLanes : last_lanes);
  }
  SB_INLINE void put(float* to, int i, T value) const {
    if constexpr (scalar) to[i] = value;
    else store(to + i * kLanes, value, Whole || i < Count - 1 ? kLanes : last_lanes);
  }
};

// Calls body(span) for a run of up to kSlabChannels channels. A few channels are quicker one by one than masked.
template <class Body>
SB_INLINE void with_span(Index channels, Body body) {
  if (channels == kSlabChannels) return body(Span<kSlabVectors, Vec>());
  if (channels < kLanes && channels <= 4)
    return with_constant<4>(channels, [&](auto count) SB_LAMBDA { body(Span<count(), float>()); });
  with_constant<kSlabVectors>(ceil_div(channels, kLanes), [&](auto count) SB_LAMBDA {
    body(Span<count(), Vec, false>{channels - (count() - 1) * kLanes});
  });
}

// The samples of one tile and offset group. Each array is taps×capacity.
class Samples {
 public:
  explicit Samples(const Deformation& d);
  void locate(Index image, Index group, Range pixels);

  const Index capacity, size;
  Scratch<int32_t> cells;  // the top left corner's pixel in a slab
  Scratch<> weights;       // four arrays, one for each corner, with the mask multiplied in
  Scratch<> fractions;     // 2·taps×capacity: how far down, then right, of that corner
  Scratch<> factors;       // the mask
  Range rows;              // of the image, that hold all the corners

 private:
  const Deformation& d_;
  Scratch<> origins_;
};

// The border is one column, which also ends the row before, one row above and two below. A sample that lies wholly
// outside the image points at those two. Rows are filled only when samples reach them, so they are warm when used,
// and a thread that has part of the output touches only part of the memory.
class Slab {
 public:
  Slab(const Shape& image, Index max_channels) : image_(image), memory_((image.h + 3) * (image.w + 1) * max_channels) {}
  // Starts as a copy of `source`, or as zeros if that is null.
  void reset(const StridedValues* source, Index image, Range channels);
  void reach(Range rows);
  void copy_to(const StridedValues& destination);

  float* channel(Index c) const { return memory_ + c - channels_.begin; }
  Index pitch() const { return channels_.size(); }
  Index row_pitch() const { return (image_.w + 1) * pitch(); }

 private:
  void fill(Index begin, Index end);
  const Shape image_;
  Scratch<> memory_;
  const StridedValues* source_ = nullptr;
  Index index_ = 0;
  Range channels_{}, filled_{};
};

// The four corners of samples in a slab, for a run of channels.
struct Corners {
  float* data;
  Index pitch, row_pitch, size;
  const int32_t* cells;
  const float* weights;

  Corners(const Slab& slab, const Samples& samples, Index channel)
      : data(slab.channel(channel)),
        pitch(slab.pitch()),
        row_pitch(slab.row_pitch()),
        size(samples.size),
        cells(samples.cells),
        weights(samples.weights) {}
  SB_INLINE float* address(Index sample, int corner) const {
    return data + cells[sample] * pitch + (corner & 1) * pitch + (corner >> 1) * row_pitch;
  }
  SB_INLINE float weight(Index sample, int corner) const { return weights[corner * size + sample]; }
};

// A depthwise filter's taps×kSlabChannels weights for a slab.
inline void load_filters(const Deformation& d, Range channels, float* to) {
  reformat_block(d.weight.at(channels.begin, 0, 0), to, {channels.size(), d.weight.n_step, 1},
                 {d.taps, d.weight.step, kSlabChannels});
}

// Calls body(image, pixels) for each image's part of a run of the batch's output pixels.
template <class Body>
SB_INLINE void for_images(const Deformation& d, Range run, Body body) {
  for_groups(run, d.pixels, [&](Index image, Range part) {
    body(image, Range{part.begin - image * d.pixels, part.end - image * d.pixels});
  });
}

}  // namespace sb
