// The entry points of dense and depthwise convolution. No packed weights outlive a call, so none can go stale.
#include "cpu/filters.h"
#include "cpu/reformat.h"
#include "cpu/stencil.h"

namespace sb {
namespace {

bool is_depthwise(Shape input, Shape weight) {
  require(weight.c == input.c || (weight.c == 1 && weight.n == input.c), "expected dense or depthwise weights");
  return weight.c != input.c;
}

Algorithm conv_forward(const Tensor& input_tensor, const Tensor& weight_tensor, const Tensor& bias, const Tensor& skip,
                       const Tensor& result, Activation activation, SB_WINDOW_PARAMETERS) {
  const auto input = input_tensor.image();
  const Flat w = weight_tensor.strided();
  const Window window = SB_WINDOW(w.h, w.w);
  const auto out = result.required().image(window.output(input, w.n));
  const auto convolve = is_depthwise(input, w) ? convolve_depthwise : convolve_dense;
  const PackedWeights weights({w.data, w.n, w.n_step, w.c, w.c_step, window.taps(), w.step});
  return convolve(input, Stencil::forward(window.y, window.x, out), weights,
                  {bias.dense(out.c), activation, skip.image(out)}, out);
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
