// Depthwise deformable convolution, forward, on channels-last maps with a taps×C fp32 weight.
//
// A team takes one output pixel. Its lanes locate as many taps as there are lanes, then all sweep those taps.
#include "cuda/sampling.h"

namespace sb {
namespace {

template <class T, int N>
__global__ void __launch_bounds__(kBlock, 6)
    forward_kernel(Sampling s, Teams teams, Image<T> input, const float* weight, const float* bias, Image<T> output) {
  const Index pixel = thread_index() / teams.seats;
  const Seat seat = teams.seat(thread_index() % teams.seats, pixel < s.pixels);
  const Pixel at = pixel_of(pixel, s.out);

  float total[N];
  const Pack<float, N> start = load<N>(bias, seat.channel, bias && seat.has_channels);
#pragma unroll
  for (int i = 0; i < N; ++i) total[i] = start[i];

  for (Index first = 0; first < s.taps; first += teams.size) {
    Sample mine{};
    if (seat.has_team && first + seat.rank < s.taps)
      mine = s.sample(s.place(at, seat.group, first + seat.rank), at.image, input.pitch);
    const Sample* samples = share(mine, seat.rank);
    const int count = !seat.has_channels ? 0 : s.taps - first < teams.size ? int(s.taps - first) : teams.size;
#pragma unroll 2
    for (int j = 0; j < count; ++j) {
      const Sample sample = samples[j];
      const Corners<T, N> corners(input, sample, seat);
      const Pack<float, N> factors = load<N>(weight, (first + j) * s.in.c + seat.channel);
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] += factors[i] * corners.blend(sample, i);
    }
  }
  if (seat.has_channels) store(output.data, pixel * output.pitch + seat.channel, total);
}

void SB_KERNEL(deform_forward, const Deformation& deformation, Tensor input, Tensor weight, Tensor bias,
               Tensor result) {
  const Sampling s = sampling_of(deformation);
  with_packs(input.required(), result.required(), s.groups, [&](auto value, auto pack) {
    using T = decltype(value);
    const Teams teams(s.in.c, s.groups, pack);
    launch(forward_kernel<T, decltype(pack)::value>, s.pixels * teams.seats, s.stream, s, teams, input.image<T>(s.in),
           by_channel(weight.required(), s.taps * s.in.c), by_channel(bias, s.in.c), result.image<T>(s.out));
  });
}

}  // namespace
}  // namespace sb
