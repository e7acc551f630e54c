// The entry points of convolution. Only the forward pass takes groups, other than one for each channel.
#include "cpu/filters.h"
#include "cpu/pairs.h"
#include "cpu/reformat.h"
#include "cpu/stencil.h"

namespace sb {
namespace {

bool is_depthwise(Shape input, Shape weight) {
  require(weight.c == input.c || (weight.c == 1 && weight.n == input.c), "expected dense or depthwise weights");
  return weight.c != input.c;
}

// It has only a shape, unless the map is in fp32.
Image<float> floats_of(const Map& map) {
  return map.dtype() == DType::kFloat32 ? map.words() : Image<float>{map, nullptr, map.c};
}

// Or else in bf16.
bool is_in_fp32(const Tensor& map, const Tensor& other) {
  const DType dtype = map.required().dtype;
  require(other.required().dtype == dtype && (dtype == DType::kFloat32 || dtype == DType::kBFloat16),
          "expected both maps in fp32, or both in bf16");
  return dtype == DType::kFloat32;
}

// A depthwise layer computes in fp32, whatever its input is in.
Algorithm convolve(const Map& input, Stencil stencil, const Right& weights, const Epilogue& epilogue,
                   const Image<float>& out, bool is_depthwise) {
  if (is_depthwise && input.dtype() != DType::kFloat32) stencil.source = &input;
  const Image<float> words = is_depthwise ? floats_of(input) : input.words();
  return (is_depthwise && !stencil.taps.empty() ? convolve_depthwise : convolve_dense)(words, stencil, weights,
                                                                                       epilogue, out);
}

// For bf16 maps and fp32 weights. False if the work is still to be done.
bool try_winograd(const Tensor& input, const Stencil& stencil, const Weights& weights, const Epilogue& epilogue,
                  const Tensor& result) {
  return result.dtype == DType::kBFloat16 && input.shape().c == weights.inner_count &&
         suits_winograd_from_bfloat16(input.shape(), stencil, weights.columns) &&
         convolve_winograd(input.image<BFloat16>(), stencil, PackedWeights(weights), epilogue,
                           result.image<BFloat16>());
}

Index SB_KERNEL(filter_panel_width, Index filters) { return panel_width(filters); }

void SB_KERNEL(pack_filters, const Tensor& weight, Index in_channels, const Tensor& result) {
  const Filters filters(weight, in_channels, weight.shape().n);
  const Index size = filters.group(0).packed_size();
  float* const to = result.required().dense(filters.groups * size);
  for (Index group = 0; group < filters.groups; ++group) pack(filters.group(group), to + group * size);
}

// The floats that `transform_filters` would write for this call, or 0 if they would not help.
Index SB_KERNEL(transformed_filters_size, Index images, Index in_channels, Index height, Index width,
                Index out_channels, const Window& window) {
  const Image<float> in{{images, in_channels, height, width}, nullptr, in_channels};
  const WindowAxes axes(window, 3, 3);
  const Stencil stencil = Stencil::forward(axes.y, axes.x, axes.output(in, out_channels));
  return suits_transformed_filters(in, stencil, out_channels) ? transformed_size(in_channels, out_channels) : 0;
}

void SB_KERNEL(transform_winograd_filters, const Tensor& weight, const Tensor& result) {
  const Filters filters(weight, weight.shape().c, weight.shape().n);
  require(filters.h == 3 && filters.w == 3, "expected 3×3 weights");
  float* const to = result.required().dense(transformed_size(filters.c, filters.n));
  transform_filters(PackedWeights(filters.group(0)), filters.c, filters.n, to);
}

// Each map may be in fp32, bf16 or 8 bits. A dense layer's weights are packed in its input's format, or else in fp32,
// which serves bf16 too. A bf16 input then has a channel of zeros after an odd number.
Algorithm SB_KERNEL(conv_forward, const Tensor& input, const Tensor& weight, const Tensor& transformed,
                    const Tensor& bias, const Tensor& skip, const Tensor& result, Activation activation,
                    bool skip_first, const Window& window, Index groups,
                    const std::optional<Quantisation>& quantisation) {
  const Quantisation codes = quantisation.value_or(Quantisation{});
  const Map in(input.required(), input.shape(), codes.input_encoding);
  const Index channels = result.shape().c;
  const bool is_depthwise = groups > 1 && groups == in.c && groups == channels;
  const bool rounds = !is_depthwise && in.dtype() == DType::kBFloat16 && weight.rank == 4;
  require(!rounds || in.c == round_up(weight.shape().c, 2) * groups, "the weights do not suit the input's channels");
  const Filters filters(weight, is_depthwise ? in.c : rounds ? weight.shape().c * groups : in.words().c, channels);
  require(is_depthwise ? filters.is_depthwise : filters.groups == groups, "the weights have other groups");
  const WindowAxes axes(window, filters.h, filters.w);
  const Shape shape = axes.output(in, channels);
  const Product product = is_depthwise ? Product::kFloat32 : product_for(in.dtype(), quantisation);
  require(product == Product::kFloat32 || rounds || filters.group(0).is_packed, "expected packed weights");
  const Converter whole{Map(result, shape, codes.result_encoding),
                        Map(skip, shape, codes.skip_encoding),
                        in.dtype() == DType::kUInt8 && !is_depthwise ? codes.scale.dense(channels) : nullptr,
                        bias.dense(channels),
                        activation,
                        skip_first};
  const bool is_fp32 =
      product == Product::kFloat32 && result.dtype == DType::kFloat32 && (!skip || skip.dtype == DType::kFloat32);

  if (rounds && groups == 1 && !skip &&
      try_winograd(input, Stencil::forward(axes.y, axes.x, shape), filters.group(0), {whole.bias, activation}, result))
    return kWinograd;
  const auto convolve_group = [&](Index group) {
    const Map from = in.channels(share(in.c, filters.groups, group));
    const Converter to = whole.channels(share(channels, filters.groups, group));
    Stencil stencil = Stencil::forward(axes.y, axes.x, shape);
    const Epilogue epilogue = is_fp32
                                  ? Epilogue{to.bias, activation, skip ? to.skip.words() : Image<float>{}, skip_first}
                                  : Epilogue{nullptr, activation, {}, skip_first, &to};
    const Image<float> out = is_fp32 ? to.out.words() : Image<float>{to.out, nullptr, to.out.c};
    const RoundedWeights weights(filters.group(group), product);
    if (is_depthwise) return convolve(from, stencil, weights, epilogue, out, true);
    const Image<float> words = from.words();
    if (transformed) {
      require(is_fp32 && groups == 1 && suits_transformed_filters(words, stencil, out.c), "transformed is of no use");
      const float* const planes = transformed.dense(transformed_size(words.c, out.c));
      if (convolve_transformed(words, stencil, planes, epilogue, out)) return kWinograd;
    }
    const Scratch<> padding(words.c);
    if (from.dtype() == DType::kUInt8) from.encode_zeros(padding), stencil.padding = padding;
    return convolve_dense(words, stencil, weights, epilogue, out);
  };
  if (filters.groups == 1) return convolve_group(0);
  // Threads take whole groups if there are enough to share out evenly.
  const Index parts = groups % thread_count() == 0 || groups > 4 * thread_count() ? groups : 1;
  parallel_parts(parts, [&](Index part) {
    const Range mine = share(groups, parts, part);
    for (Index group = mine.begin; group < mine.end; ++group) convolve_group(group);
  });
  return kDirect;
}

// A convolution of the gradient with the reversed kernel; with a stride, one for each phase of the input's pixels.
// Both gradients are in fp32, or in bf16, where a dense layer's has a channel of zeros after an odd number.
Algorithm SB_KERNEL(conv_input_grad, const Tensor& grad_output, const Tensor& weight, const Tensor& grad_input,
                    const Window& window) {
  const bool is_fp32 = is_in_fp32(grad_input, grad_output);
  const Converter converter{Map(grad_input, grad_input.shape()), {}, nullptr, nullptr, Activation::kNone, false};
  const Image<float> out = floats_of(converter.out);
  const Flat w = weight.strided();
  const WindowAxes axes(window, w.h, w.w);
  const bool depthwise = is_depthwise(out, w), rounds = !is_fp32 && !depthwise;
  const Map grad(grad_output, axes.output(out, round_up(w.n, rounds ? 2 : 1)));
  const Epilogue epilogue{nullptr, Activation::kNone, {}, false, is_fp32 ? nullptr : &converter};
  const float* const last = w.at(0, 0, axes.taps() - 1);
  const Weights reversed = depthwise ? Weights{last, w.n, w.n_step, 1, 0, axes.taps(), -w.step}
                                     : Weights{last, w.c, w.c_step, w.n, w.n_step, axes.taps(), -w.step};
  if (rounds && window.stride_y * window.stride_x == 1 &&
      try_winograd(grad_output, Stencil::backward(axes.y, axes.x, out, 0, 0), reversed, {}, grad_input))
    return kWinograd;
  const RoundedWeights packed(reversed, rounds ? Product::kBFloat16 : Product::kFloat32);
  Algorithm algorithm = kDirect;
  for (Index top = 0; top < std::min(window.stride_y, out.h); ++top)
    for (Index left = 0; left < std::min(window.stride_x, out.w); ++left)
      algorithm = convolve(grad, Stencil::backward(axes.y, axes.x, out, top, left), packed, epilogue, out, depthwise);
  return algorithm;
}

Algorithm SB_KERNEL(conv_weight_grad, const Tensor& input, const Tensor& grad_output, const Tensor& grad_weight,
                    const Window& window) {
  const bool is_fp32 = is_in_fp32(input, grad_output);
  const Map in(input, input.shape());
  const Flat w = grad_weight.strided();
  const WindowAxes axes(window, w.h, w.w);
  const Map grad(grad_output, axes.output(in, w.n));
  Stencil stencil = Stencil::forward(axes.y, axes.x, grad);
  if (!is_fp32) stencil.source = &in;
  const Scratch<> sums(grad_weight.count());
  const Algorithm algorithm = [&] {
    if (is_depthwise(in, w))
      return depthwise_weight_grad(floats_of(in), stencil, floats_of(grad), sums, is_fp32 ? nullptr : &grad);
    if (is_fp32) return dense_weight_grad(in.words(), stencil, grad.words(), sums);
    if (suits_winograd_from_bfloat16(in, stencil, grad.c) &&
        winograd_weight_grad(input.image<BFloat16>(), stencil, grad_output.image<BFloat16>(), sums))
      return kWinograd;
    return bfloat16_weight_grad(in, stencil, grad, sums);
  }();
  parallel_ranges(ceil_div(w.n, kLanes), grad_weight.count() / 2, [&](Range run) {
    const Index first = run.begin * kLanes, count = std::min(w.n, run.end * kLanes) - first;
    reformat_block(sums + first, w.at(first, 0, 0), {axes.taps(), w.c * w.n, w.step}, {w.c, w.n, w.c_step},
                   {count, 1, w.n_step});
  });
  return algorithm;
}

}  // namespace
}  // namespace sb
