#include "cpu/stencil.h"

#include "cpu/pairs.h"

namespace sb {
namespace {

bool reads_padding(const Image<float>& input, const Stencil& s) {
  return s.taps.front().dy < 0 || s.taps.front().dx < 0 || (s.height - 1) * s.y_stride + s.taps.back().dy >= input.h ||
         (s.width - 1) * s.x_stride + s.taps.back().dx >= input.w;
}

}  // namespace

Stencil Stencil::forward(WindowAxis y, WindowAxis x, Shape output) {
  Stencil stencil{{}, y.stride, x.stride, output.h, output.w};
  for (Index i = 0; i < y.kernel; ++i)
    for (Index j = 0; j < x.kernel; ++j) stencil.taps.push_back({y.origin(0, i), x.origin(0, j), i * x.kernel + j});
  return stencil;
}

Stencil Stencil::backward(WindowAxis y, WindowAxis x, Shape input, Index top, Index left) {
  Stencil stencil{
      {},  1,    1,   ceil_div(input.h - top, y.stride), ceil_div(input.w - left, x.stride), y.stride, x.stride,
      top, left, true};
  for (Index i = 0; i < y.kernel; ++i)
    for (Index j = 0; j < x.kernel; ++j) {
      const Index dy = top - y.origin(0, y.kernel - 1 - i), dx = left - x.origin(0, x.kernel - 1 - j);
      if (dy % y.stride == 0 && dx % x.stride == 0)
        stencil.taps.push_back({dy / y.stride, dx / x.stride, i * x.kernel + j});
    }
  return stencil;
}

Band::Band(const Image<float>& input, const Stencil& s, Index max_rows)
    : input_(input),
      stencil_(s),
      copies_(s.source || reads_padding(input, s)),
      width_(copies_ ? (s.width - 1) * s.x_stride + s.reach_x() : input.w),
      buffer_(copies_ ? (max_rows * s.y_stride + (max_rows / s.height + 2) * s.reach_y()) * width_ * input.c : 0),
      row_offsets_(max_rows) {}

void Band::load(Range rows) {
  const Stencil& s = stencil_;
  const Index channels = input_.c, row_size = width_ * pitch(), first_x = s.taps[0].dx;
  const Index before = std::clamp<Index>(-first_x, 0, width_), end = std::clamp(input_.w - first_x, before, width_);
  const auto pad = [&](float* to, Index pixels) {
    if (!s.padding) return zero_floats(to, pixels * channels);
    for (Index x = 0; x < pixels; ++x) copy_floats(to + x * channels, s.padding, channels);
  };
  float* to = buffer_;
  for (Index row = rows.begin, count; row < rows.end; row += count) {
    const Index image = row / s.height, first_y = row % s.height * s.y_stride + s.taps[0].dy;
    count = std::min(s.height - row % s.height, rows.end - row);
    const Index start = copies_ ? to - buffer_ : input_.at(image, first_y, first_x) - input_.data;
    for (Index i = 0; i < count; ++i) row_offsets_[row - rows.begin + i] = start + i * s.y_stride * row_size;
    if (!copies_) continue;
    for (Index y = first_y; y < first_y + (count - 1) * s.y_stride + s.reach_y(); ++y, to += row_size) {
      if (y < 0 || y >= input_.h || before == end) {
        pad(to, width_);
        continue;
      }
      const Index first = (image * input_.h + y) * input_.w + first_x + before;
      const float* const from = s.source ? nullptr : input_.pixel(first);
      pad(to, before);
      if (s.reads_pairs) read_pairs(*s.source, {first, first + end - before}, to + before * channels, channels);
      else if (s.source) s.source->read({first, first + end - before}, to + before * channels, channels);
      else if (input_.pitch == channels) copy_floats(to + before * channels, from, (end - before) * channels);
      else
        for (Index x = before; x < end; ++x)
          copy_floats(to + x * channels, from + (x - before) * input_.pitch, channels);
      pad(to + end * channels, width_ - end);
    }
  }
}

// Only gradients are scattered, and they have no bias, activation or skip.
void Epilogue::convert(const Stencil& s, const float* sums, Index pitch, Range rows, Range channels) const {
  if (!s.scatters()) return (*converter)(sums, pitch, {rows.begin * s.width, rows.end * s.width}, channels);
  const Map& out = converter->out;
  const Index step = s.x_spacing * out.pitch();
  out.with_values([&](auto* values) SB_LAMBDA {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index y = row / s.height * out.h + row % s.height * s.y_spacing + s.top;
      auto* to = values + (y * out.w + s.left) * out.pitch() + channels.begin;
      for (Index x = 0; x < s.width; ++x, to += step, sums += pitch)
        for_vectors(channels.size(),
                    [&](Index c, Index lanes) SB_LAMBDA { encode(to + c, load(sums + c), lanes, Encoding{}); });
    }
  });
}

}  // namespace sb
