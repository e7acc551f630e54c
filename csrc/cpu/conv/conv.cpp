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

Index filter_panel_width(Index filters) { return panel_width(filters); }
SB_KERNEL(filter_panel_width);

void pack_filters(const Tensor& weight, Index in_channels, const Tensor& result) {
  const Filters filters(weight, in_channels, weight.shape().n);
  const Index size = filters.group(0).packed_size();
  float* const to = result.required().dense(filters.groups * size);
  for (Index group = 0; group < filters.groups; ++group) pack(filters.group(group), to + group * size);
}
SB_KERNEL(pack_filters);

// One of `groups` equal slices of a map's channels.
Image<float> group_of(Image<float> map, Index group, Index groups) {
  map.c /= groups;
  if (map) map.data += group * map.c;
  return map;
}

Algorithm conv_forward(const Tensor& input_tensor, const Tensor& weight, const Tensor& bias, const Tensor& skip,
                       const Tensor& result, Activation activation, bool skip_first, SB_WINDOW_PARAMETERS) {
  const auto input = input_tensor.image();
  const Filters filters(weight, input.c, result.shape().c);
  const Window window = SB_WINDOW(filters.h, filters.w);
  const auto out = result.image(window.output(input, filters.n));
  const Stencil stencil = Stencil::forward(window.y, window.x, out);
  const Epilogue epilogue{bias.dense(out.c), activation, skip.image(out), skip_first};
  const auto convolve = filters.is_depthwise ? convolve_depthwise : convolve_dense;
  const Index groups = filters.groups;
  if (groups == 1) return convolve(input, stencil, PackedWeights(filters.group(0)), epilogue, out);
  // Threads take whole groups if there are enough to share out evenly.
  const Index parts = groups % thread_count() == 0 || groups > 4 * thread_count() ? groups : 1;
  parallel_parts(parts, [&](Index part) {
    const Range mine = share(groups, parts, part);
    for (Index group = mine.begin; group < mine.end; ++group) {
      Epilogue own = epilogue;
      own.skip = group_of(own.skip, group, groups);
      if (own.bias) own.bias += group * out.c / groups;
      convolve(group_of(input, group, groups), stencil, PackedWeights(filters.group(group)), own,
               group_of(out, group, groups));
    }
  });
  return kDirect;
}
SB_KERNEL(conv_forward);

// A convolution of the gradient with the reversed kernel; with a stride, one for each phase of the input's pixels.
Algorithm conv_input_grad(const Tensor& grad_tensor, const Tensor& weight_tensor, const Tensor& result,
                          SB_WINDOW_PARAMETERS) {
  const auto out = result.image();
  const Flat w = weight_tensor.strided();
  const Window window = SB_WINDOW(w.h, w.w);
  const auto grad = grad_tensor.required().image(window.output(out, w.n));
  const bool depthwise = is_depthwise(out, w);
  const float* const last = w.at(0, 0, window.taps() - 1);
  const PackedWeights packed(depthwise ? Weights{last, w.n, w.n_step, 1, 0, window.taps(), -w.step}
                                       : Weights{last, w.c, w.c_step, w.n, w.n_step, window.taps(), -w.step});
  Algorithm algorithm = kDirect;
  for (Index top = 0; top < std::min(stride_y, out.h); ++top)
    for (Index left = 0; left < std::min(stride_x, out.w); ++left) {
      const Stencil stencil = Stencil::backward(window.y, window.x, out, top, left);
      const auto convolve = depthwise && !stencil.taps.empty() ? convolve_depthwise : convolve_dense;
      algorithm = convolve(grad, stencil, packed, {}, out);
    }
  return algorithm;
}
SB_KERNEL(conv_input_grad);

Algorithm conv_weight_grad(const Tensor& input_tensor, const Tensor& grad_tensor, const Tensor& result,
                           SB_WINDOW_PARAMETERS) {
  const auto input = input_tensor.image();
  const Flat w = result.strided();
  const Window window = SB_WINDOW(w.h, w.w);
  const auto grad = grad_tensor.required().image(window.output(input, w.n));
  const Scratch<> sums(result.count());
  const Algorithm algorithm = (is_depthwise(input, w) ? depthwise_weight_grad : dense_weight_grad)(
      input, Stencil::forward(window.y, window.x, grad), grad, sums);
  parallel_ranges(ceil_div(w.n, kLanes), result.count() / 2, [&](Range run) {
    const Index first = run.begin * kLanes, count = std::min(w.n, run.end * kLanes) - first;
    reformat_block(sums + first, w.at(first, 0, 0), {window.taps(), w.c * w.n, w.step}, {w.c, w.n, w.c_step},
                   {count, 1, w.n_step});
  });
  return algorithm;
}
SB_KERNEL(conv_weight_grad);

}  // namespace
}  // namespace sb
