// Depthwise deformable convolution: the input's gradient, gathered instead of scattered.
//
// Scattering takes four atomic additions for each sample and channel. Here the samples, numbered by output pixel,
// offset group and tap, are first sorted by the cell between four input pixels that they fall in, which takes two
// integer atomics a sample, whatever the channel count. A team then takes one input pixel and reads the samples of the
// four cells around it, which lie in two ranges of the sorted order.
#include "cuda/sampling.h"

namespace sb {
namespace {

// For each image and offset group there are (H + 1)×(W + 1) cells, named by their top left pixel, from -1.
SB_SHARED Index cell_of(const Sampling& s, Index image, Index group, Index top, Index left) {
  return ((image * s.groups + group) * (s.in.h + 1) + top + 1) * (s.in.w + 1) + left + 1;
}
SB_SHARED Index cell_count(const Sampling& s) { return cell_of(s, s.in.n, 0, -1, -1); }
SB_SHARED Index sample_count(const Sampling& s) { return s.pixels * s.groups * s.taps; }

// A sample that touches no pixel gets the number after the last cell's.
__device__ __forceinline__ Index cell_of_sample(const Sampling& s, Index sample) {
  const Index group = sample / s.taps % s.groups;
  const Pixel at = pixel_of(sample / s.taps / s.groups, s.out);
  const Place p = s.place(at, group, sample % s.taps);
  const bool touches = p.top >= -1 && p.top < s.in.h && p.left >= -1 && p.left < s.in.w;
  return touches ? cell_of(s, at.image, group, p.top, p.left) : cell_count(s);
}

__device__ __forceinline__ Index fetch_add(Index* counter, Index amount) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(counter), static_cast<unsigned long long>(amount));
}

// Cell c is counted at c + 1, so that the running sum of the counts holds where each cell starts.
__global__ void __launch_bounds__(kBlock) count_kernel(Sampling s, Index* counts, Index* cells) {
  const Index sample = thread_index();
  if (sample >= sample_count(s)) return;
  const Index cell = cell_of_sample(s, sample);
  if (cell < cell_count(s)) fetch_add(counts + cell + 1, 1);
  if (cells) cells[sample] = cell;
}

// The order within a cell varies from run to run. A stable sort of `cells` is the repeatable alternative.
__global__ void __launch_bounds__(kBlock) place_kernel(Sampling s, Index* counts, const Index* starts, Index* order) {
  const Index sample = thread_index();
  if (sample >= sample_count(s)) return;
  const Index cell = cell_of_sample(s, sample);
  if (cell < cell_count(s)) order[starts[cell] + fetch_add(counts + cell + 1, -1) - 1] = sample;
}

// What one sample adds to an input pixel: `share` of the gradient at `pixel`, times the weight of `tap`.
struct alignas(16) Contribution {
  Index pixel;
  int tap;
  float share;
};

template <class T, int N>
__global__ void __launch_bounds__(kBlock, 6)
    gather_kernel(Sampling s, Teams teams, const float* weight, Image<T> grad, const Index* starts, const Index* order,
                  Image<T> input_grad) {
  const Index pixel = thread_index() / teams.seats;
  const Pixel at = pixel_of(pixel, s.in);
  const Seat seat = teams.seat(thread_index() % teams.seats, at.image < s.in.n);

  Index above = 0, above_count = 0, beside = 0, total_count = 0;
  if (seat.has_team) {
    const Index* row = starts + cell_of(s, at.image, seat.group, at.y - 1, at.x - 1);
    above = row[0], above_count = row[2] - above;
    beside = row[s.in.w + 1], total_count = above_count + row[s.in.w + 3] - beside;
  }

  float total[N] = {};
  for (Index first = 0; __any_sync(kAllLanes, first < total_count); first += teams.size) {
    Contribution mine{};
    if (const Index next = first + seat.rank; next < total_count) {
      const Index sample = order[next < above_count ? above + next : beside + next - above_count];
      const Index source = sample / s.taps / s.groups, tap = sample % s.taps;
      const Place p = s.place(pixel_of(source, s.out), seat.group, tap);
      mine = {source, int(tap),
              (p.top == at.y ? 1 - p.down : p.down) * (p.left == at.x ? 1 - p.right : p.right) * p.mask};
    }
    const Contribution* contributions = share(mine, seat.rank);
    const int count = !seat.has_channels ? 0 : total_count - first < teams.size ? int(total_count - first) : teams.size;
#pragma unroll 4
    for (int j = 0; j < count; ++j) {
      const Contribution c = contributions[j];
      const Pack<T, N> values = load<N>(grad.data, c.pixel * grad.pitch + seat.channel);
      const Pack<float, N> factors = load<N>(weight, c.tap * s.in.c + seat.channel);
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] += c.share * factors[i] * values[i];
    }
  }
  if (seat.has_channels) store(input_grad.data, pixel * input_grad.pitch + seat.channel, total);
}

Index* by_cell(const Sampling& s, const Tensor& tensor) { return tensor.required().dense<Index>(cell_count(s) + 1); }

void SB_KERNEL(deform_count, const Deformation& deformation, Tensor counts, Tensor cells) {
  const Sampling s = sampling_of(deformation);
  launch(count_kernel, sample_count(s), s.stream, s, by_cell(s, counts), cells.dense<Index>(sample_count(s)));
}

void SB_KERNEL(deform_place, const Deformation& deformation, Tensor counts, Tensor starts, Tensor order) {
  const Sampling s = sampling_of(deformation);
  launch(place_kernel, sample_count(s), s.stream, s, by_cell(s, counts), by_cell(s, starts),
         order.required().dense<Index>(sample_count(s)));
}

void SB_KERNEL(deform_gather, const Deformation& deformation, Tensor weight, Tensor grad_output, Tensor starts,
               Tensor order, Tensor grad_input) {
  const Sampling s = sampling_of(deformation);
  require(s.taps <= INT32_MAX, "the kernel has too many taps");
  with_packs(grad_output.required(), grad_input.required(), s.groups, [&](auto value, auto pack) {
    using T = decltype(value);
    const Teams teams(s.in.c, s.groups, pack);
    launch(gather_kernel<T, decltype(pack)::value>, s.in.pixels() * teams.seats, s.stream, s, teams,
           by_channel(weight.required(), s.taps * s.in.c), grad_output.image<T>(s.out), by_cell(s, starts),
           order.required().dense<Index>(sample_count(s)), grad_input.image<T>(s.in));
  });
}

}  // namespace
}  // namespace sb
