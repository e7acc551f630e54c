// The steps of the strip gate on either side of its BatchNorm, channels-last, with vectors along the channels.
//
// Pooling and blurring are one pass that writes only the coarse map. The four strips merge into one sparse depthwise
// stencil. Backward finds the maxima again and gathers, so no two threads write to one pixel.
// The coarse maps are in fp32, and the others all in fp32 or all in bf16.
#include <cmath>

#include "cpu/bfloat16.h"
#include "cpu/stencil.h"

namespace sb {
namespace {

constexpr float kBlur[] = {0.125f, 0.375f, 0.375f, 0.125f};
constexpr Index kStrips = 4, kStripWeights = 33, kReach = 6;

// A row of a map.
template <class T>
struct Line {
  T* data;
  Index pitch;
  T* pixel(Index index) const { return data + index * pitch; }
};

Shape coarse_shape(Shape x) {
  require(x.c > 0 && x.pixels() > 0, "the map is empty");
  return {x.n, x.c, ceil_div<Index>(x.h, 3), ceil_div<Index>(x.w, 3)};
}

// Where tap k of the blur reads for a coarse index: reflected, or the edge where the side is too short for that.
Index blur_source(Index coarse, Index k, Index size) {
  return std::max<Index>(0, size - 1 - std::abs(size - 1 - std::abs(3 * coarse + k - 1)));
}

// The blur seen from a fine index, which only these two coarse indices read.
struct Readers {
  Index index[2];
  float weight[2];

  static Readers of(Index fine, Index size) {
    Readers readers{{fine / 3, std::min(fine / 3 + 1, (size - 1) / 3)}, {}};
    for (Index i = 0; i <= readers.index[1] - readers.index[0]; ++i)
      for (Index k = 0; k < 4; ++k) readers.weight[i] += blur_source(readers.index[i], k, size) == fine ? kBlur[k] : 0;
    return readers;
  }
};

// The coarse index that nearest-neighbour resizing gives each fine one.
struct Resize : Scratch<Index> {
  Resize(Index size, Index coarse) : Scratch<Index>(size) {
    for (Index i = 0; i < size; ++i) data()[i] = i * coarse / size;
  }
};

// The taps that can reach a pixel of the map, and which of them each of the strips' weights belongs to.
struct Strips {
  Stencil stencil;
  Index channels, tap_of[kStrips * kStripWeights];  // -1 for a weight that only ever meets padding

  explicit Strips(Shape map) : stencil{{}, 1, 1, map.h, map.w}, channels(map.c) {
    const Index down = std::min(kReach, map.h - 1), right = std::min(kReach, map.w - 1), side = 2 * right + 1;
    Index numbers[(2 * kReach + 1) * (2 * kReach + 1)] = {};
    numbers[0] = numbers[(2 * down + 1) * side - 1] = 1;  // a stencil's first and last taps must bound the others
    for (Index i = 0; i < kStrips * kStripWeights; ++i) {
      const Index strip = i / kStripWeights, along = i % kStripWeights / 3 - 5,
                  across = i % 3 - 1 - (strip / 2) * along;
      const Index dy = strip % 2 ? across : along, dx = strip % 2 ? along : across;
      tap_of[i] = std::abs(dy) <= down && std::abs(dx) <= right ? (dy + down) * side + dx + right : -1;
      if (tap_of[i] >= 0) numbers[tap_of[i]] = 1;
    }
    for (Index place = 0; place < (2 * down + 1) * side; ++place)
      if (numbers[place]) stencil.taps.push_back({place / side - down, place % side - right, numbers[place] = taps()});
    for (Index& tap : tap_of) tap = tap < 0 ? tap : numbers[tap];
  }
  Index taps() const { return Index(stencil.taps.size()); }

  // The taps are symmetric about the centre, so the transpose is the same stencil with its weights reversed.
  void apply(const Tensor& strips, bool transposed, const Image<float>& input, const Image<float>& out) const {
    const float* const weights = strips.required().dense(channels * kStrips * kStripWeights);
    const Index step = padded(channels);
    const Scratch<> merged(taps() * step, 0.0f);
    for (Index i = 0; i < kStrips * kStripWeights; ++i)
      if (tap_of[i] >= 0) {
        float* const to = merged + (transposed ? taps() - 1 - tap_of[i] : tap_of[i]) * step;
        for (Index c = 0; c < channels; ++c) to[c] += weights[c * kStrips * kStripWeights + i];
      }
    convolve_depthwise(input, stencil, Right::row_major(merged, step, channels), {}, out);
  }
};

template <class T>
void pool_and_blur(const Image<T> x, const Image<float> out) {
  parallel_ranges(out.n * out.h, x.pixels() * ceil_div(x.c, kLanes) * 16, [=](Range rows) {
    const Scratch<Vec> memory(x.w);
    Vec* const line = memory;
    for (Index row = rows.begin; row < rows.end; ++row)
      for_vectors(x.c, [&](Index c, Index lanes) SB_LAMBDA {
        for (Index k = 0; k < 4; ++k) {
          const Index image = row / out.h, y = blur_source(row % out.h, k, x.h);
          const T *const above = x.at(image, std::max<Index>(y - 1, 0), 0) + c, *const middle = x.at(image, y, 0) + c,
                         *const below = x.at(image, std::min(y + 1, x.h - 1), 0) + c;
          const auto column = [&](Index i) SB_LAMBDA {
            const Index at = i * x.pitch;
            return larger(larger(load(above + at, lanes), load(middle + at, lanes)), load(below + at, lanes));
          };
          Vec here = column(0), left = here;
          for (Index i = 0; i < x.w; ++i) {
            const Vec right = column(std::min(i + 1, x.w - 1));
            line[i] = kBlur[k] * larger(larger(left, here), right) + (k ? line[i] : Vec{});
            left = here, here = right;
          }
        }
        for (Index j = 0; j < out.w; ++j) {
          Vec sum{};
          SB_UNROLLED_FOR (Index k = 0; k < 4; ++k) sum += kBlur[k] * line[blur_source(j, k, x.w)];
          store(out.pixel(row * out.w + j) + c, sum, lanes);
        }
      });
  });
}

void SB_KERNEL(strip_filter, const Tensor& input, const Tensor& strips, const Tensor& blurred, const Tensor& filtered) {
  const Image<float> coarse = blurred.required().image(coarse_shape(input.shape()));
  with_type_of(input, [&](auto type) { pool_and_blur(input.image<decltype(type)>(), coarse); });
  Strips(coarse).apply(strips, false, coarse, filtered.required().image(coarse));
}

void SB_KERNEL(apply_coarse_gate, const Tensor& input, const Tensor& gate, const Tensor& result) {
  with_type_of(input, [&](auto type) {
    using T = decltype(type);
    const Image<T> x = input.image<T>(), out = result.required().image<T>(x);
    const Image<float> coarse = gate.required().image(coarse_shape(x));
    const Resize resize(x.w, coarse.w);
    const Index* const columns = resize;
    parallel_ranges(x.n * x.h, x.pixels() * ceil_div(x.c, kLanes) * 8, [=](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Line<T> from{x.pixel(row * x.w), x.pitch}, to{out.pixel(row * x.w), out.pitch};
        const Line<float> gates{coarse.at(row / x.h, row % x.h * coarse.h / x.h, 0), coarse.pitch};
        for_vectors(x.c, [&, width = x.w](Index c, Index lanes) SB_LAMBDA {
          for (Index i = 0; i < width; ++i)
            store(to.pixel(i) + c, load(from.pixel(i) + c, lanes) * load(gates.pixel(columns[i]) + c, lanes), lanes);
        });
      }
    });
  });
}

void SB_KERNEL(coarse_gate_grad, const Tensor& input, const Tensor& grad_output, const Tensor& grad_gate) {
  with_type_of(input, [&](auto type) {
    using T = decltype(type);
    const Image<T> x = input.image<T>(), grad = grad_output.required().image<T>(x);
    const Image<float> out = grad_gate.required().image(coarse_shape(x));
    const Resize resize(x.w, out.w);
    const Index* const columns = resize;
    parallel_ranges(out.n * out.h, x.pixels() * ceil_div(x.c, kLanes) * 8, [=](Range rows) {
      const Index vectors = ceil_div(x.c, kLanes);
      const Scratch<Vec> line(out.w * vectors);
      for (Index row = rows.begin; row < rows.end; ++row) {
        const Index image = row / out.h, i = row % out.h;
        std::fill_n(line.data(), out.w * vectors, Vec{});
        for (Index y = ceil_div(i * x.h, out.h); y < ceil_div((i + 1) * x.h, out.h); ++y)
          for (Index j = 0; j < x.w; ++j)
            for_vectors(x.c, [&](Index c, Index lanes) SB_LAMBDA {
              line[columns[j] * vectors + c / kLanes] +=
                  load(x.at(image, y, j) + c, lanes) * load(grad.at(image, y, j) + c, lanes);
            });
        for (Index j = 0; j < out.w; ++j)
          copy_floats(out.pixel(row * out.w + j), reinterpret_cast<const float*>(line + j * vectors), x.c);
      }
    });
  });
}

// The gradient that a value gets from the three windows of 3 that hold it, along one axis. The first maximum wins.
SB_INLINE Vec routed(const Vec* value, const Vec* grad, Index step) {
  const Vec before = at_least(value[-step], value[-2 * step]), after = at_least(value[step], value[2 * step]);
  const Vec as_last = *value > before ? grad[-step] : Vec{}, as_first = *value >= after ? grad[step] : Vec{};
  return as_last + as_first + (*value > value[-step] ? (*value >= value[step] ? *grad : Vec{}) : Vec{});
}

// A 3×3 maximum is a maximum along rows and then along columns, so its gradient goes back one axis at a time.
template <class T>
void input_grad(const Image<T> x, const Image<float> gate, const Image<T> grad, const Image<float> grad_blurred,
                const Image<T> out) {
  constexpr Index kBand = 16;
  const Index bands = ceil_div(x.h, kBand), vectors = ceil_div(x.c, kLanes), width = x.w, wide = width + 4;
  const Resize columns(width, gate.w);
  const Scratch<Readers> readers(width);
  for (Index j = 0; j < width; ++j) readers[j] = Readers::of(j, width);
  parallel_ranges(x.n * bands * vectors, x.pixels() * vectors * 40, [&](Range tasks) {
    // Each has a margin of two pixels all round.
    const Scratch<Vec> values((kBand + 4) * wide, splat(-INFINITY)), row_maxima((kBand + 4) * wide),
        pooled_grads((kBand + 4) * wide);
    const Scratch<Vec> line(wide, Vec{}), coarse_line(gate.w);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index image = task / (bands * vectors), top = task / vectors % bands * kBand,
                  bottom = std::min(x.h, top + kBand);
      const Index c = task % vectors * kLanes, lanes = std::min(kLanes, x.c - c);
      for (Index y = top - 2; y < bottom + 2; ++y) {
        const Index at = (y - top + 2) * wide + 2;
        Vec *const value = values + at, *const maximum = row_maxima + at, *const pooled = pooled_grads + at;
        if (y < 0 || y >= x.h) {
          std::fill_n(maximum, width, splat(-INFINITY)), std::fill_n(pooled, width, Vec{});
          continue;
        }
        const Line<T> from{x.at(image, y, 0) + c, x.pitch};
        for (Index j = 0; j < width; ++j) value[j] = load(from.pixel(j), lanes);
        const Readers rows = Readers::of(y, x.h);
        for (Index j = 0; j < gate.w; ++j)
          coarse_line[j] = rows.weight[0] * load(grad_blurred.at(image, rows.index[0], j) + c, lanes) +
                           rows.weight[1] * load(grad_blurred.at(image, rows.index[1], j) + c, lanes);
        for (Index j = 0; j < width; ++j) {
          const Readers r = readers[j];
          maximum[j] = at_least(at_least(value[j - 1], value[j]), value[j + 1]);
          pooled[j] = r.weight[0] * coarse_line[r.index[0]] + r.weight[1] * coarse_line[r.index[1]];
        }
      }
      for (Index y = top; y < bottom; ++y) {
        const Index at = (y - top + 2) * wide + 2;
        const Line<T> grad_output{grad.at(image, y, 0) + c, grad.pitch}, to{out.at(image, y, 0) + c, out.pitch};
        const Line<float> gates{gate.at(image, y * gate.h / x.h, 0) + c, gate.pitch};
        for (Index j = 0; j < width; ++j) line[j + 2] = routed(row_maxima + at + j, pooled_grads + at + j, wide);
        for (Index j = 0; j < width; ++j) {
          const Vec direct = load(grad_output.pixel(j), lanes) * load(gates.pixel(columns[j]), lanes);
          store(to.pixel(j), direct + routed(values + at + j, line + j + 2, 1), lanes);
        }
      }
    }
  });
}

// Either gradient may be None.
void SB_KERNEL(strip_gate_backward, const Tensor& input, const Tensor& strips, const Tensor& blurred,
               const Tensor& gate, const Tensor& grad_filtered, const Tensor& grad_output, const Tensor& grad_input,
               const Tensor& grad_strips) {
  const Shape x = input.shape();
  const Image<float> coarse = blurred.required().image(coarse_shape(x)), grad = grad_filtered.required().image(coarse);
  const Strips merged(coarse);
  if (float* to = grad_strips.dense(x.c * kStrips * kStripWeights)) {
    const Scratch<> sums(merged.taps() * x.c);
    depthwise_weight_grad(coarse, merged.stencil, grad, sums);
    for (Index c = 0; c < x.c; ++c)
      for (const Index tap : merged.tap_of) *to++ = tap < 0 ? 0 : sums[tap * x.c + c];
  }
  if (!grad_input) return;
  const Scratch<> memory(coarse.pixels() * x.c);
  const Image<float> grad_blurred{coarse, memory, x.c};
  merged.apply(strips, true, grad, grad_blurred);
  with_type_of(input, [&](auto type) {
    using T = decltype(type);
    input_grad(input.image<T>(), gate.required().image(coarse), grad_output.required().image<T>(x), grad_blurred,
               grad_input.image<T>(x));
  });
}

}  // namespace
}  // namespace sb
