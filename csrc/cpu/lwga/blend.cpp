// Blends two channels-last maps by gates from a 7×7 convolution of their channel mean and maximum.
//
// The convolution works on pairs of zero-padded planes, with vectors along the flattened rows. Threads take images.
#include <cmath>

#include "cpu/activation.h"
#include "cpu/bfloat16.h"
#include "cpu/partial_sums.h"

namespace sb {
namespace {

constexpr Index kSide = 7, kReach = 3, kTaps = kSide * kSide;

template <int Distance = kLanes / 2>
SB_INLINE float largest_lane(Vec value) {
  if constexpr (Distance == 0) return value[0];
  else return largest_lane<Distance / 2>(at_least(value, shuffle<pick_partner<Distance>>(value, value)));
}

struct Planes {
  Index width, span, size;  // of a padded row; from the first pixel to past the last; of a plane
  Scratch<> memory;

  explicit Planes(Shape map)
      : width(map.w + kReach),
        span(padded(map.h * width)),
        size(span + 2 * kReach * (width + 1)),
        memory(2 * size, 0.0f) {}
  // Pixel (y, x) is at y·width + x. One run of zeros lies both right of a row and left of the next.
  float* operator[](Index plane) const { return memory + plane * size + kReach * (width + 1); }
  Index offset(Index tap) const { return (tap / kSide - kReach) * width + tap % kSide - kReach; }
};

// Calls store_pair(at, first, second) with vectors of the convolution's two outputs. `weights` are output, input, tap.
template <class Store>
SB_INLINE void convolve(const Planes& in, const float* weights, Store store_pair) {
  for (Index at = 0; at < in.span; at += kLanes) {
    Vec sums[2][2] = {};
    for (Index row = 0; row < kTaps; row += kSide)
      SB_UNROLLED_FOR (Index column = 0; column < kSide; ++column)
        SB_UNROLLED_FOR (int i = 0; i < 2; ++i) {
          const Vec value = load(in[i] + at + in.offset(row) + column);
          SB_UNROLLED_FOR (int o = 0; o < 2; ++o) sums[o][i] += value * weights[(2 * o + i) * kTaps + row + column];
        }
    store_pair(at, sums[0][0] + sums[0][1], sums[1][0] + sums[1][1]);
  }
}

template <class T>
struct Blend {
  Image<T> near, far;
  Index area, threads;
  float* saved;  // for each image, planes of the mean, the maximum and the two gates

  Blend(const Tensor& near_map, const Tensor& far_map, const Tensor& kept)
      : near(near_map.image<T>()),
        far(far_map.required().image<T>(near)),
        area(near.h * near.w),
        threads(std::min(near.n, threads_for(near.pixels() * 50))),
        saved(kept.required().dense(4 * near.pixels())) {
    require(near.c > 0 && near.pixels() > 0, "the map is empty");
  }

  // Calls body(pixel, saved, at) with a pixel's number, its first saved value, and its place in a padded plane.
  template <class Body>
  SB_INLINE void for_pixels(Index image, Body body) const {
    for (Index y = 0, i = 0; y < near.h; ++y)
      for (Index x = 0; x < near.w; ++x, ++i)
        body(image * area + i, saved + 4 * image * area + i, y * (near.w + kReach) + x);
  }
};

void SB_KERNEL(blend_forward, const Tensor& near, const Tensor& far, const Tensor& weight, const Tensor& bias,
               const Tensor& saved, const Tensor& result) {
  with_type_of(near, [&](auto type) {
    using T = decltype(type);
    const Blend<T> blend(near, far, saved);
    const Image<T> near_map = blend.near, far_map = blend.far, out = result.required().image<T>(near_map);
    const float *const weights = weight.required().dense(4 * kTaps), *const biases = bias.required().dense(2);
    const Index area = blend.area;
    const float per_channel = 0.5f / near_map.c;
    parallel_parts(blend.threads, [=](Index thread) {
      const Planes summary(near_map), gates(near_map);
      for (Index image = share(near_map.n, blend.threads, thread).begin;
           image < share(near_map.n, blend.threads, thread).end; ++image) {
        blend.for_pixels(image, [&](Index pixel, float* values, Index at) SB_LAMBDA {
          Vec sum{}, largest = splat(-INFINITY);
          for_vectors(near_map.c, [&](Index c, Index lanes) SB_LAMBDA {
            const Vec a = load(near_map.pixel(pixel) + c, lanes), b = load(far_map.pixel(pixel) + c, lanes);
            sum += a + b, largest = lane_numbers() < int32_t(lanes) ? at_least(largest, at_least(a, b)) : largest;
          });
          summary[0][at] = values[0] = sum_lanes(sum) * per_channel,
          summary[1][at] = values[area] = largest_lane(largest);
        });
        convolve(summary, weights, [&](Index at, Vec first, Vec second) SB_LAMBDA {
          store(gates[0] + at, sigmoid(first + biases[0])), store(gates[1] + at, sigmoid(second + biases[1]));
        });
        blend.for_pixels(image, [&](Index pixel, float* values, Index at) SB_LAMBDA {
          const float first = values[2 * area] = gates[0][at], second = values[3 * area] = gates[1][at];
          for_vectors(near_map.c, [&](Index c, Index lanes) SB_LAMBDA {
            store(out.pixel(pixel) + c,
                  first * load(near_map.pixel(pixel) + c, lanes) + second * load(far_map.pixel(pixel) + c, lanes),
                  lanes);
          });
        });
      }
    });
  });
}

// `parameter_grads` receives the weight's gradient and then the bias's.
void SB_KERNEL(blend_backward, const Tensor& near, const Tensor& far, const Tensor& weight, const Tensor& saved,
               const Tensor& grad_output, const Tensor& grad_near, const Tensor& grad_far,
               const Tensor& parameter_grads) {
  with_type_of(near, [&](auto type) {
    using T = decltype(type);
    const Blend<T> blend(near, far, saved);
    const Image<T> near_map = blend.near, maps[] = {near_map, blend.far},
                   grad = grad_output.required().image<T>(near_map);
    const Image<T> grads[] = {grad_near.required().image<T>(near_map), grad_far.required().image<T>(near_map)};
    const float* const weights = weight.required().dense(4 * kTaps);
    float transposed[4 * kTaps];
    for (Index pair = 0; pair < 4; ++pair)
      std::reverse_copy(weights + pair * kTaps, weights + (pair + 1) * kTaps,
                        transposed + (pair % 2 * 2 + pair / 2) * kTaps);
    const PartialSums totals(parameter_grads.required().dense(4 * kTaps + 2), 4 * kTaps + 2, blend.threads);
    const Index area = blend.area;
    const float per_channel = 0.5f / near_map.c;
    parallel_parts(blend.threads, [&](Index thread) {
      const Planes summary(near_map), logit_grads(near_map), summary_grads(near_map);
      float* const total = totals.of(thread);
      for (Index image = share(near_map.n, blend.threads, thread).begin;
           image < share(near_map.n, blend.threads, thread).end; ++image) {
        blend.for_pixels(image, [&](Index pixel, const float* values, Index at) SB_LAMBDA {
          SB_UNROLLED_FOR (int m = 0; m < 2; ++m) {
            Vec sum{};
            for_vectors(near_map.c, [&](Index c, Index lanes) SB_LAMBDA {
              sum += load(grad.pixel(pixel) + c, lanes) * load(maps[m].pixel(pixel) + c, lanes);
            });
            const float gate = values[(2 + m) * area];
            summary[m][at] = values[m * area], logit_grads[m][at] = sum_lanes(sum) * gate * (1 - gate);
          }
        });
        for (Index row = 0; row < 4 * kTaps; row += kSide) {
          const Index output = row / (2 * kTaps);
          const float* const from = summary[row / kTaps % 2] + summary.offset(row % kTaps);
          Vec sums[kSide] = {}, sum_grad{};
          for (Index at = 0; at < summary.span; at += kLanes) {
            const Vec factor = load(logit_grads[output] + at);
            sum_grad += factor;
            SB_UNROLLED_FOR (Index column = 0; column < kSide; ++column)
              sums[column] += factor * load(from + at + column);
          }
          SB_UNROLLED_FOR (Index column = 0; column < kSide; ++column) total[row + column] += sum_lanes(sums[column]);
          if (row % (2 * kTaps) == 0) total[4 * kTaps + output] += sum_lanes(sum_grad);
        }
        convolve(logit_grads, transposed, [&](Index at, Vec mean, Vec maximum) SB_LAMBDA {
          store(summary_grads[0] + at, mean * per_channel), store(summary_grads[1] + at, maximum);
        });
        blend.for_pixels(image, [&](Index pixel, const float* values, Index at) SB_LAMBDA {
          // Counting down from the first channel, so that the largest number marks the first maximum.
          const auto rank = [&](int m, Index c) SB_LAMBDA {
            return float((2 - m) * near_map.c - c) - __builtin_convertvector(lane_numbers(), Vec);
          };
          Vec holders{};
          SB_UNROLLED_FOR (int m = 0; m < 2; ++m)
            for_vectors(near_map.c, [&](Index c, Index lanes) SB_LAMBDA {
              const Vec ranks = lane_numbers() < int32_t(lanes) ? rank(m, c) : Vec{};
              holders = load(maps[m].pixel(pixel) + c, lanes) == values[area] ? at_least(holders, ranks) : holders;
            });
          const float first = largest_lane(holders);
          SB_UNROLLED_FOR (int m = 0; m < 2; ++m)
            for_vectors(near_map.c, [&](Index c, Index lanes) SB_LAMBDA {
              const Vec grad_map = load(grad.pixel(pixel) + c, lanes) * values[(2 + m) * area] + summary_grads[0][at];
              store(grads[m].pixel(pixel) + c, rank(m, c) == first ? grad_map + summary_grads[1][at] : grad_map, lanes);
            });
        });
      }
    });
    totals.add_up();
  });
}

}  // namespace
}  // namespace sb
