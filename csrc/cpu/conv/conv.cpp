// The entry points of convolution. Only the forward pass takes groups, other than one for each channel.
#include "cpu/filters.h"
#include "cpu/reformat.h"
#include "cpu/stencil.h"

namespace sb {
namespace {

bool is_depthwise(Shape input, Shape weight) {
  require(weight.c == input.c || (weight.c == 1 && weight.n == input.c), "expected dense or depthwise weights");
  return weight.c != input.c;
}

Index SB_KERNEL(filter_panel_width, Index filters) { return panel_width(filters); }

void SB_KERNEL(pack_filters, const Tensor& weight, Index in_channels, const Tensor& result) {
  const Filters filters(weight, in_channels, weight.shape().n);
  const Index size = filters.group(0).packed_size();
  float* const to = result.required().dense(filters.groups * size);
  for (Index group = 0; group < filters.groups; ++group) pack(filters.group(group), to + group * size);
}

// One of `groups` equal slices of a map's channels.
Image<float> group_of(Image<float> map, Index group, Index groups) {
  map.c /= groups;
  if (map) map.data += group * map.c;
  return map;
}

Algorithm SB_KERNEL(conv_forward, const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& skip,
                    const Tensor& result, Activation activation, bool skip_first, const Window& window) {
  const auto in = input.image();
  const Filters filters(weight, in.c, result.shape().c);
  const WindowAxes axes(window, filters.h, filters.w);
  const auto out = result.image(axes.output(in, filters.n));
  const Stencil stencil = Stencil::forward(axes.y, axes.x, out);
  const Epilogue epilogue{bias.dense(out.c), activation, skip.image(out), skip_first};
  const auto convolve = filters.is_depthwise ? convolve_depthwise : convolve_dense;
  const Index groups = filters.groups;
  if (groups == 1) return convolve(in, stencil, PackedWeights(filters.group(0)), epilogue, out);
  // Threads take whole groups if there are enough to share out evenly.
  const Index parts = groups % thread_count() == 0 || groups > 4 * thread_count() ? groups : 1;
  parallel_parts(parts, [&](Index part) {
    const Range mine = share(groups, parts, part);
    for (Index group = mine.begin; group < mine.end; ++group) {
      Epilogue own = epilogue;
      own.skip = group_of(own.skip, group, groups);
      if (own.bias) own.bias += group * out.c / groups;
      convolve(group_of(in, group, groups), stencil, PackedWeights(filters.group(group)), own,
               group_of(out, group, groups));
    }
  });
  return kDirect;
}

// A convolution of the gradient with the reversed kernel; with a stride, one for each phase of the input's pixels.
Algorithm SB_KERNEL(conv_input_grad, const Tensor& grad_output, const Tensor& weight, const Tensor& grad_input,
                    const Window& window) {
  const auto out = grad_input.image();
  const Flat w = weight.strided();
  const WindowAxes axes(window, w.h, w.w);
  const auto grad = grad_output.required().image(axes.output(out, w.n));
  const bool depthwise = is_depthwise(out, w);
  const float* const last = w.at(0, 0, axes.taps() - 1);
  const PackedWeights packed(depthwise ? Weights{last, w.n, w.n_step, 1, 0, axes.taps(), -w.step}
                                       : Weights{last, w.c, w.c_step, w.n, w.n_step, axes.taps(), -w.step});
  Algorithm algorithm = kDirect;
  for (Index top = 0; top < std::min(window.stride_y, out.h); ++top)
    for (Index left = 0; left < std::min(window.stride_x, out.w); ++left) {
      const Stencil stencil = Stencil::backward(axes.y, axes.x, out, top, left);
      const auto convolve = depthwise && !stencil.taps.empty() ? convolve_depthwise : convolve_dense;
      algorithm = convolve(grad, stencil, packed, {}, out);
    }
  return algorithm;
}

Algorithm SB_KERNEL(conv_weight_grad, const Tensor& input, const Tensor& grad_output, const Tensor& grad_weight,
                    const Window& window) {
  const auto in = input.image();
  const Flat w = grad_weight.strided();
  const WindowAxes axes(window, w.h, w.w);
  const auto grad = grad_output.required().image(axes.output(in, w.n));
  const Scratch<> sums(grad_weight.count());
  const Algorithm algorithm = (is_depthwise(in, w) ? depthwise_weight_grad : dense_weight_grad)(
      in, Stencil::forward(axes.y, axes.x, grad), grad, sums);
  parallel_ranges(ceil_div(w.n, kLanes), grad_weight.count() / 2, [&](Range run) {
    const Index first = run.begin * kLanes, count = std::min(w.n, run.end * kLanes) - first;
    reformat_block(sums + first, w.at(first, 0, 0), {axes.taps(), w.c * w.n, w.step}, {w.c, w.n, w.c_step},
                   {count, 1, w.n_step});
  });
  return algorithm;
}

}  // namespace
}  // namespace sb
