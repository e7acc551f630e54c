// ECA's two sweeps over a map, contiguous or channels-last: sums for each image and channel, and a scaling by them.
// Work goes by blocks of pixels. Each block has sums of its own, so they do not depend on the number of threads.
#include "cpu/eca.h"

#include "cpu/activation.h"
#include "cpu/bfloat16.h"
#include "cpu/partial_sums.h"

namespace sb {

void add_parts(const float* sums, Index parts, Index channels, double factor, float* totals) {
  const Scratch<double> exact(channels, 0.0);
  add_rows(sums, parts, channels, exact);
  for (Index c = 0; c < channels; ++c) totals[c] = float(exact[c] * factor);
}

void channel_gates(const float* means, Index channels, const float* weights, Index size, float* gates) {
  const Scratch<> wide(padded(channels) + size, 0.0f);
  copy_floats(wide + size / 2, means, channels);
  for_vectors(channels, [&](Index c, Index lanes) {
    Vec logits{};
    for (Index k = 0; k < size; ++k) logits += load(wide + c + k) * weights[k];
    store(gates + c, sigmoid(logits), lanes);
  });
}

namespace {

// A block is a run of one image's pixels: of all its channels if they come last, and otherwise of one.
struct Blocks : Shape {
  const bool channels_last;
  const Index area = h * w, length = channels_last ? 256 : 4096, runs = ceil_div(area, length);
  const Index planes = channels_last ? 1 : c;

  template <class T>
  T* data(const Tensor& map) const {
    if (!channels_last) return map.required().dense<T>(pixels() * c);
    const Image<T> image = map.required().image<T>(*this);
    require(image.pitch == c, "expected a dense map");
    return image.data;
  }

  // Calls body(image, channel, run, offset, pixels).
  template <class Body>
  void for_each(Body body) const {
    parallel_ranges(n * planes * runs, 4 * pixels() * c / kLanes, [&](Range tasks) {
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index plane = task / runs, run = task % runs, first = plane * area + run * length;
        body(plane / planes, plane % planes, run, channels_last ? first * c : first,
             std::min(length, area - run * length));
      }
    });
  }
};

// Σ a, or Σ a·b, over `count` vectors `step` apart, on four chains of additions.
template <bool Product, class T>
SB_INLINE Vec sum_vectors(const T* a, const T* b, Index at, Index count, Index step, Index lanes) {
  const auto term = [&](Index i) SB_LAMBDA {
    const Vec value = load(a + at + i * step, lanes);
    return Product ? value * load(b + at + i * step, lanes) : value;
  };
  Vec sums[4] = {};
  Index i = 0;
  for (; i + 4 <= count; i += 4) {
    SB_UNROLLED_FOR (int chain = 0; chain < 4; ++chain) sums[chain] += term(i + chain);
  }
  for (; i < count; ++i) sums[0] += term(i);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <bool Product, class T>
void sum_channels(const Blocks& blocks, const T* a, const T* b, double factor, float* totals) {
  const Index channels = blocks.c;
  const Scratch<> sums(blocks.n * blocks.runs * channels);
  blocks.for_each([&](Index n, Index channel, Index run, Index at, Index count) {
    float* const to = sums + (n * blocks.runs + run) * channels;
    if (blocks.channels_last) {
      for_vectors(channels, [&](Index c, Index lanes) SB_LAMBDA {
        store(to + c, sum_vectors<Product>(a, b, at + c, count, channels, lanes), lanes);
      });
    } else {
      const Index rest = count % kLanes;
      to[channel] = sum_lanes(sum_vectors<Product>(a, b, at, count / kLanes, kLanes, kLanes) +
                              sum_vectors<Product>(a, b, at + count - rest, 1, 0, rest));
    }
  });
  for (Index n = 0; n < blocks.n; ++n)
    add_parts(sums + n * blocks.runs * channels, blocks.runs, channels, factor, totals + n * channels);
}

template <class T>
void scale_channels(const Blocks& blocks, const T* from, const float* scales, const float* offsets, T* to) {
  blocks.for_each([=, channels = blocks.c](Index n, Index channel, Index, Index at, Index count) {
    const float *const scale = scales + n * channels, *const offset = offsets + n * channels;
    if (blocks.channels_last) {
      for (Index end = at + count * channels; at < end; at += channels)
        for_vectors(channels, [&](Index c, Index lanes) SB_LAMBDA {
          store(to + at + c, load(from + at + c, lanes) * load(scale + c, lanes) + load(offset + c, lanes), lanes);
        });
    } else {
      for_vectors(count, [=, factor = scale[channel], term = offset[channel]](Index i, Index lanes)
                             SB_LAMBDA { store(to + at + i, load(from + at + i, lanes) * factor + term, lanes); });
    }
  });
}

// `pooled`, 2×N×C, receives the means and the gates.
void SB_KERNEL(eca_forward, const Tensor& input, const Tensor& weight, bool channels_last, const Tensor& result,
               const Tensor& pooled) {
  with_type_of(input, [&](auto type) {
    using T = decltype(type);
    const Blocks blocks{input.shape(), channels_last};
    const Index count = blocks.n * blocks.c;
    const T* const x = blocks.data<T>(input);
    const float* const weights = weight.required().dense(weight.count());
    float *const means = pooled.required().dense(2 * count), *const gates = means + count;
    sum_channels<false, T>(blocks, x, nullptr, 1.0 / double(blocks.area), means);
    for (Index at = 0; at < count; at += blocks.c)
      channel_gates(means + at, blocks.c, weights, weight.count(), gates + at);
    scale_channels(blocks, x, gates, Scratch<>(count, 0.0f), blocks.data<T>(result));
  });
}

// sums, N×C, receives Σ input·grad_output.
void SB_KERNEL(eca_gate_sums, const Tensor& input, const Tensor& grad_output, bool channels_last, const Tensor& sums) {
  with_type_of(input, [&](auto type) {
    using T = decltype(type);
    const Blocks blocks{input.shape(), channels_last};
    sum_channels<true>(blocks, blocks.data<T>(input), blocks.data<T>(grad_output), 1,
                       sums.required().dense(blocks.n * blocks.c));
  });
}

// grad_input = grad_output·gates + offsets.
void SB_KERNEL(eca_input_grad, const Tensor& grad_output, const Tensor& gates, const Tensor& offsets,
               bool channels_last, const Tensor& grad_input) {
  with_type_of(grad_output, [&](auto type) {
    using T = decltype(type);
    const Blocks blocks{grad_output.shape(), channels_last};
    const Index count = blocks.n * blocks.c;
    scale_channels(blocks, blocks.data<T>(grad_output), gates.required().dense(count), offsets.required().dense(count),
                   blocks.data<T>(grad_input));
  });
}

}  // namespace
}  // namespace sb
