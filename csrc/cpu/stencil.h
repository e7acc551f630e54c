// A convolution as a list of taps, and the zero-padded bands of input that let its kernels run without edge tests.
#pragma once

#include <vector>

#include "cpu/matmul.h"
#include "cpu/parallel.h"
#include "geometry.h"

namespace sb {

struct Tap {
  Index dy, dx;  // output (y, x) reads input (y·y_stride + dy, x·x_stride + dx)
  Index index;   // which of the packed taps holds its weights
};

// Its taps are a grid in row-major order, so the first and the last bound them all.
struct Stencil {
  std::vector<Tap> taps;
  Index y_stride, x_stride, height, width;  // the size is the output's
  // Output (y, x) is stored at (y·y_spacing + top, x·x_spacing + left).
  Index y_spacing = 1, x_spacing = 1, top = 0, left = 0;
  bool of_gradient = false;
  const float* padding = nullptr;  // the words of a pixel outside the input, if they are not zeros
  const Map* source = nullptr;     // where a band gets its floats, if the input has only a shape
  bool reads_pairs = false;        // or its words, as `read_pairs` gives them

  static Stencil forward(WindowAxis y, WindowAxis x, Shape output);
  // The pixels (top + i·stride, left + j·stride) of the input's gradient, for a kernel packed in reverse.
  static Stencil backward(WindowAxis y, WindowAxis x, Shape input, Index top, Index left);

  bool scatters() const { return y_spacing * x_spacing > 1; }
  Index reach_y() const { return taps.back().dy - taps.front().dy + 1; }
  Index reach_x() const { return taps.back().dx - taps.front().dx + 1; }
  Index taps_across() const {
    return std::count_if(taps.begin(), taps.end(), [&](const Tap& tap) { return tap.dy == taps[0].dy; });
  }
  // The input pixels that a run of output rows reads and the rows before it do not.
  Range fresh_pixels(const Image<float>& input, Range rows) const {
    const auto first = [&](Index row) {
      return (row / height * input.h + row % height * y_stride + taps.back().dy) * input.w;
    };
    return {first(rows.begin) - (y_stride - 1) * input.w, first(rows.end) - (y_stride - 1) * input.w};
  }
  // Where an output row starts. Rows are numbered through all the images.
  Index row_start(const Image<float>& out, Index row) const {
    return out.at(row / height, row % height * y_spacing + top, left) - out.data;
  }
};

// The input that a run of output rows reads, with its padding, in dense pixels. No copy is made where none is needed.
class Band {
 public:
  Band(const Image<float>& input, const Stencil& stencil, Index max_rows);
  void load(Range rows);
  // How many output rows make a band of about this many pixels.
  static Index rows_for(const Stencil& stencil, Index pixels) { return std::max<Index>(1, pixels / stencil.width); }

  const float* data() const { return copies_ ? buffer_ : input_.data; }
  Index pitch() const { return copies_ ? input_.c : input_.pitch; }
  // From data(), the first tap of the first pixel of each row; and from a pixel's first tap, each of its taps.
  const Index* row_offsets() const { return row_offsets_; }
  Index tap_offset(const Tap& tap) const {
    return ((tap.dy - stencil_.taps[0].dy) * width_ + tap.dx - stencil_.taps[0].dx) * pitch();
  }

 private:
  const Image<float>& input_;
  const Stencil& stencil_;
  const bool copies_;
  const Index width_;
  Scratch<> buffer_;
  Scratch<Index> row_offsets_;
};

// What happens to a convolution's sums: activation(sums + bias) + skip, or activation(sums + bias + skip).
struct Epilogue {
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  Image<float> skip = {};
  bool skip_first = false;
  const Converter* converter = nullptr;  // in place of all that, and `out` then has only a shape

  // Queues the memory that a run of pixels is written to.
  void expect(Prefetcher& upcoming, const Image<float>& out, Range pixels) const {
    converter ? upcoming.add(converter->out.addresses(pixels)) : upcoming.add(out, pixels);
  }
  // Gives the converter the sums of a run of a stencil's rows, whose pixels lie `pitch` apart.
  void convert(const Stencil&, const float* sums, Index pitch, Range rows, Range channels) const;
  // For a run of pixels from `pixel` on, and of channels from `channel` on.
  Result at(const Image<float>& out, Index pixel, Index channel = 0) const {
    if (converter) {
      Result result{};
      result.converter = converter, result.pixel = pixel, result.channel = channel;
      return result;
    }
    return {out.pixel(pixel) + channel,
            out.pitch,
            false,
            bias ? bias + channel : nullptr,
            activation,
            skip ? skip.pixel(pixel) + channel : nullptr,
            skip.pitch,
            nullptr,
            skip_first};
  }
};

// The one whose result was kept. The entry points return it, or a test could not tell a faulty one from its redo.
enum Algorithm : Index { kDirect, kNarrow, kWinograd, kDepthwise };

// Each works on all the threads that it is worth. Weights' gradients are taps×C×O, or taps×C when depthwise.
Algorithm convolve_dense(const Image<float>& input, const Stencil&, const Right& weights, const Epilogue&,
                         const Image<float>& out);
Algorithm convolve_depthwise(const Image<float>& input, const Stencil&, const Right& weights, const Epilogue&,
                             const Image<float>& out);
Algorithm dense_weight_grad(const Image<float>& input, const Stencil&, const Image<float>& grad, float* weight_grad);
Algorithm bfloat16_weight_grad(const Map& input, Stencil, const Map& grad, float* weight_grad);
// A gradient that has only a shape gets its floats from `grad_source`.
Algorithm depthwise_weight_grad(const Image<float>& input, const Stencil&, const Image<float>& grad, float* weight_grad,
                                const Map* grad_source = nullptr);

// The dense functions try the rest first. These return false unless the output is narrow enough, or if it holds a NaN.
bool convolve_narrow(const Image<float>& input, const Stencil&, const Right& weights, const Epilogue&,
                     const Image<float>& out);
bool narrow_weight_grad(const Image<float>& input, const Stencil&, const Image<float>& grad, float* weight_grad);

// The transforms spread a NaN, an infinity or an outlier's rounding error further than the convolution does. These
// return false if they may have, and the work must then be done again directly. The maps are in fp32 or bf16, and the
// rest in fp32.
bool suits_winograd(Shape input, const Stencil&, Index out_channels);
bool suits_winograd_from_bfloat16(Shape input, const Stencil&, Index out_channels);
template <class T>
bool convolve_winograd(const Image<T>& input, const Stencil&, const Right& weights, const Epilogue&,
                       const Image<T>& out);
// With filters that are too large to transform in each call, and were transformed once.
bool suits_transformed_filters(const Image<float>& input, const Stencil&, Index out_channels);
Index transformed_size(Index in_channels, Index out_channels);
void transform_filters(const Right& weights, Index in_channels, Index out_channels, float* to);
bool convolve_transformed(const Image<float>& input, const Stencil&, const float* filters, const Epilogue&,
                          const Image<float>& out);
template <class T>
bool winograd_weight_grad(const Image<T>& input, const Stencil&, const Image<T>& grad, float* weight_grad);

}  // namespace sb
