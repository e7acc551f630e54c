#include "cpu/deform_conv/sampler.h"

namespace sb {

Deformation::Deformation(const Tensor& input_tensor, const Tensor& offset_tensor, const Tensor& weight_tensor,
                         const Tensor& mask_tensor, const Window& steps)
    : input(input_tensor),
      product(rounded_product(input_tensor)),
      weight(weight_tensor.strided()),
      window(steps, weight.h, weight.w),
      output(window.output(input, weight.n)),
      taps(window.taps()),
      pixels(output.h * output.w),
      offset_groups(offset_tensor.shape().c / (2 * taps)),
      offset(StridedValues(offset_tensor, {output.n, 2 * offset_groups * taps, output.h, output.w})),
      mask(StridedValues(mask_tensor, {output.n, offset_groups * taps, output.h, output.w})) {
  require(weight.c > 0 && input.c % weight.c == 0 && weight.n % (input.c / weight.c) == 0,
          "the weight groups do not divide");
  require(offset_groups > 0 && input.c % offset_groups == 0, "the offset groups do not divide");
  require(std::max(input.h, input.w) <= 1 << 24 && (input.h + 3) * (input.w + 1) <= INT32_MAX, "the map is too large");
}

Index Deformation::work() const {
  const Index sampling = 4 * std::max(offset_groups, ceil_div(input.c, kLanes));
  return input.n * pixels * taps * (sampling + (is_depthwise() ? 0 : input.c * ceil_div(group_outputs(), kLanes) / 2));
}

Index Deformation::slab_channels(Index wanted) const {
  Index slabs = ceil_div(input.c, kSlabChannels);
  if (input.n < wanted) slabs = round_up(slabs, ceil_div(wanted, input.n));
  return std::min(input.c, padded(ceil_div(input.c, slabs)));
}

void Deformation::read(const FlatValues& from, Index image, Range channels, Range pixels, float* to, Index channel_step,
                       Index pixel_step) {
  reformat_values(from.at(image, channels.begin, pixels.begin), to, {channels.size(), from.c_step, channel_step},
                  {pixels.size(), from.step, pixel_step});
}

void Deformation::write(const FlatValues& to, Index image, Range channels, Range pixels, const float* from,
                        Index channel_step, Index pixel_step) {
  reformat_values(from, to.at(image, channels.begin, pixels.begin), {channels.size(), channel_step, to.c_step},
                  {pixels.size(), pixel_step, to.step});
}

Samples::Samples(const Deformation& d)
    : capacity(d.tile_pixels()),
      size(d.taps * capacity),
      cells(size),
      weights(4 * size),
      fractions(2 * size, 0.0f),
      factors(size, 1.0f),
      d_(d),
      origins_(2 * capacity, 0.0f) {}

void Samples::locate(Index image, Index group, Range pixels) {
  const Index taps = d_.taps, step = capacity, plane = size;
  const WindowAxis vertical = d_.window.y, horizontal = d_.window.x;
  d_.read(d_.offset, image, {2 * group * taps, 2 * (group + 1) * taps}, pixels, fractions, step, 1);
  if (d_.mask) d_.read(d_.mask, image, {group * taps, (group + 1) * taps}, pixels, factors, step, 1);
  for (Index i = 0, y = pixels.begin / d_.output.w, x = pixels.begin % d_.output.w; i < pixels.size(); ++i) {
    origins_[i] = vertical.origin(y, 0), origins_[step + i] = horizontal.origin(x, 0);
    if (++x == d_.output.w) x = 0, ++y;
  }
  const auto floor = [](Vec value) SB_LAMBDA {
    const Vec whole = __builtin_convertvector(__builtin_convertvector(value, IntVec), Vec);
    return whole > value ? whole - 1.0f : whole;
  };
  const float height = d_.input.h, width = d_.input.w;
  const int32_t row_cells = d_.input.w + 1, nowhere = (d_.input.h + 1) * row_cells;
  float *const shifts = fractions, *const corner_weights = weights;
  const float* const mask = factors;
  int32_t* const found = cells;
  Vec highest = splat(height), lowest = splat(-2);
  for (Index p = 0; p < pixels.size(); p += kLanes) {
    const Vec first_y = load(origins_ + p), first_x = load(origins_ + step + p);
    const Vec limit =
        lane_numbers() < int32_t(pixels.size() - p) ? splat(height) : splat(-2);  // spare lanes are outside
    for (Index i = 0, at = p; i < vertical.kernel; ++i)
      for (Index j = 0; j < horizontal.kernel; ++j, at += step) {
        float* const shift = shifts + 2 * at - p;
        const auto y = sb::locate((first_y + float(i * vertical.dilation)) + load(shift), height, floor);
        const auto x = sb::locate((first_x + float(j * horizontal.dilation)) + load(shift + step), width, floor);
        const IntVec inside = (at_most(y.lower, x.lower) > -2.0f) & (y.lower < limit) & (x.lower < width);
        const IntVec cell = __builtin_convertvector(y.lower + 1.0f, IntVec) * row_cells +
                            __builtin_convertvector(x.lower + 1.0f, IntVec);
        *reinterpret_cast<IntVec*>(found + at) = inside ? cell : nowhere;
        highest = inside ? at_most(highest, y.lower) : highest, lowest = inside ? at_least(lowest, y.lower) : lowest;
        const Vec factor = load(mask + at), below = y.fraction * factor, above = (1.0f - y.fraction) * factor;
        store(shift, y.fraction), store(shift + step, x.fraction);
        store(corner_weights + at, above * (1.0f - x.fraction)), store(corner_weights + plane + at, above * x.fraction);
        store(corner_weights + 2 * plane + at, below * (1.0f - x.fraction)),
            store(corner_weights + 3 * plane + at, below * x.fraction);
      }
  }
  float top = height, bottom = -2;
  for (int lane = 0; lane < kLanes; ++lane) top = std::min(top, highest[lane]), bottom = std::max(bottom, lowest[lane]);
  // One row more than the corners need: its first cell is the border that ends the row before.
  rows = {std::max<Index>(0, top), std::min<Index>(d_.input.h, Index(bottom) + 3)};
}

void Slab::reset(const StridedValues* source, Index image, Range channels) {
  source_ = source, index_ = image, channels_ = channels, filled_ = {};
  zero_floats(memory_, row_pitch() + pitch());
  zero_floats(memory_ + (image_.h + 1) * row_pitch(), 2 * row_pitch());
}

void Slab::reach(Range rows) {
  if (rows.size() <= 0) return;
  if (!filled_.size()) filled_ = {rows.begin, rows.begin};
  fill(rows.begin, filled_.begin), fill(filled_.end, rows.end);
  filled_ = {std::min(rows.begin, filled_.begin), std::max(rows.end, filled_.end)};
}

void Slab::fill(Index begin, Index end) {
  for (Index y = begin; y < end; ++y) {
    float* const row = memory_ + (y + 1) * row_pitch();
    zero_floats(row, source_ ? pitch() : row_pitch());
    if (source_)
      reformat_values(source_->at(index_, channels_.begin, y, 0), row + pitch(), {image_.w, source_->w_step, pitch()},
                      {pitch(), source_->c_step, 1});
  }
}

void Slab::copy_to(const StridedValues& to) {
  reach({0, image_.h});
  reformat_values(memory_ + row_pitch() + pitch(), to.at(index_, channels_.begin, 0, 0),
                  {image_.h, row_pitch(), to.h_step}, {image_.w, pitch(), to.w_step}, {pitch(), 1, to.c_step});
}

}  // namespace sb
