// Depthwise deformable convolution: the gradients of the offsets, the mask and the weight, in one pass with no atomics.
//
// A warp takes one tap of a run of output pixels, and up to 32 packs of channels; where a pixel has fewer packs, the
// warp's lanes form several streams that share the run out. The offset and mask gradients are summed across a team,
// and the weight gradient along the run and then across the streams. Python adds up the runs, and a group's chunks.
#include "cuda/sampling.h"

namespace sb {
namespace {

constexpr int kRun = 64;

template <class T>
struct Backward {
  Image<T> input, grad;
  const float* weight;
  AnyMap offset_grad, mask_grad;  // a batch for each chunk
  float* weight_grad;             // runs×taps×C
  int span;                       // lanes in a stream
  Index bands;                    // warps side by side on one pixel
};

// A sample, with what its derivatives need.
struct DifferentiableSample : Sample {
  float down, right, mask;
};

template <class T, int N>
__global__ void __launch_bounds__(kBlock, 4) backward_kernel(Sampling s, Teams teams, Backward<T> b) {
  const Index warp = thread_index() / kWarp, band = warp % b.bands;
  const Index tap = warp / b.bands % s.taps, run = warp / b.bands / s.taps;
  if (run * kRun >= s.pixels) return;
  const int lane = threadIdx.x % kWarp, stream = lane / b.span, step = kWarp / b.span * teams.size;
  const Seat seat = teams.seat(band * b.span + lane % b.span, true);
  const bool moves = b.offset_grad || b.mask_grad;
  const Pack<float, N> factors = load<N>(b.weight, tap * s.in.c + seat.channel, seat.has_channels);

  float weight_grad[N] = {};
  for (int done = 0; done < kRun && run * kRun + done < s.pixels; done += step) {
    const Index first = run * kRun + done + stream * teams.size;
    const bool owns = seat.has_team && first + seat.rank < s.pixels;
    const Pixel at = pixel_of(first + seat.rank, s.out);
    DifferentiableSample mine{};
    if (owns) {
      const Place place = s.place(at, seat.group, tap);
      mine = {s.sample(place, at.image, b.input.pitch), place.down, place.right, place.mask};
    }
    const DifferentiableSample* samples = share(mine, seat.rank);

    float by_y = 0, by_x = 0, by_mask = 0;
    for (int j = 0; j < teams.size; ++j) {
      const DifferentiableSample sample = samples[j];
      const Corners<T, N> corners(b.input, sample, seat);
      const Pack<T, N> grad =
          load<N>(b.grad.data, (first + j) * b.grad.pitch + seat.channel, seat.has_channels && first + j < s.pixels);
      if (b.weight_grad) {
#pragma unroll
        for (int i = 0; i < N; ++i) weight_grad[i] += grad[i] * corners.blend(sample, i);
      }
      if (!moves) continue;
      float dots[4] = {};
#pragma unroll
      for (int i = 0; i < N; ++i) {
#pragma unroll
        for (int k = 0; k < 4; ++k) dots[k] += grad[i] * factors[i] * corners.packs[k][i];
      }
      const float upper = (1 - sample.right) * dots[0] + sample.right * dots[1];
      const float lower = (1 - sample.right) * dots[2] + sample.right * dots[3];
      if (b.offset_grad) {
        const float across = (1 - sample.down) * (dots[1] - dots[0]) + sample.down * (dots[3] - dots[2]);
        const float y = lane_sum(lower - upper, 1, teams.size), x = lane_sum(across, 1, teams.size);
        if (j == seat.rank) by_y = y * sample.mask, by_x = x * sample.mask;
      }
      if (b.mask_grad) {
        const float value = lane_sum((1 - sample.down) * upper + sample.down * lower, 1, teams.size);
        if (j == seat.rank) by_mask = value;
      }
    }

    const Index image = seat.chunk * s.out.n + at.image, channel = seat.group * s.taps + tap;
    if (owns && b.offset_grad) {
      b.offset_grad.set(image, 2 * channel, at.y, at.x, by_y);
      b.offset_grad.set(image, 2 * channel + 1, at.y, at.x, by_x);
    }
    if (owns && b.mask_grad) b.mask_grad.set(image, channel, at.y, at.x, by_mask);
  }

  if (!b.weight_grad) return;
#pragma unroll
  for (int i = 0; i < N; ++i) weight_grad[i] = lane_sum(weight_grad[i], b.span, kWarp);
  if (stream == 0 && seat.has_channels) store(b.weight_grad, (run * s.taps + tap) * s.in.c + seat.channel, weight_grad);
}

Index SB_KERNEL(deform_runs, Tensor grad_output) {
  return ceil_div<Index>(grad_output.required().shape().pixels(), kRun);
}

Index SB_KERNEL(deform_chunks, Tensor input, Tensor grad_output, Index groups) {
  require(groups > 0, "expected at least one offset group");
  Index chunks = 0;
  with_packs(input.required(), grad_output.required(), groups,
             [&](auto, auto pack) { chunks = Teams(input.shape().c, groups, pack).chunks; });
  return chunks;
}

// Each in the form that `Backward` describes, or None.
struct Gradients {
  SB_FIELDS(Tensor offset, mask, weight);
};

void SB_KERNEL(deform_backward, const Deformation& deformation, Tensor input, Tensor weight, Tensor grad_output,
               const Gradients& grads) {
  const Sampling s = sampling_of(deformation);
  with_packs(input.required(), grad_output.required(), s.groups, [&](auto value, auto pack) {
    using T = decltype(value);
    const Teams teams(s.in.c, s.groups, pack);
    const Index runs = deform_runs(grad_output), images = teams.chunks * s.out.n;
    const int span = lanes_for(teams.seats);
    const Backward<T> b{input.image<T>(s.in),
                        grad_output.image<T>(s.out),
                        by_channel(weight.required(), s.taps * s.in.c),
                        AnyMap(grads.offset, {images, 2 * s.groups * s.taps, s.out.h, s.out.w}),
                        AnyMap(grads.mask, {images, s.groups * s.taps, s.out.h, s.out.w}),
                        by_channel(grads.weight, runs * s.taps * s.in.c),
                        span,
                        ceil_div<Index>(teams.seats, span)};
    launch(backward_kernel<T, decltype(pack)::value>, runs * s.taps * b.bands * kWarp, s.stream, s, teams, b);
  });
}

}  // namespace
}  // namespace sb
