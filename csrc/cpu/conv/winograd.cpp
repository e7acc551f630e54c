// Dense 3×3 convolution at stride 1 with a quarter of the multiplications: Winograd's F(4×4, 3×3), and its transpose
// for the weights' gradient. Each 6×6 patch of input becomes 36 values a channel, and each of those 36 planes is one
// matrix product. Threads take runs of patches, a cache-sized block at a time.
//
// The points are 0, ±5/8, ±3/2 and infinity, which keeps the rounding error to a few times a direct sum's.
#include "cpu/conv/patches.h"
#include "cpu/partial_sums.h"
#include "cpu/pixel_blocks.h"

namespace sb {
namespace {

using Patches = PatchesOf<4>;
constexpr int kPlanes = 36, kOctaves = 5;
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
constexpr float kScale0 = 1 / (aa * bb), kScaleA = 1 / (2 * aa * (aa - bb)), kScaleB = 1 / (2 * bb * (bb - aa));

// The one-dimensional transforms.
SB_INLINE void of_input(const Vec (&d)[6], Vec (&r)[6]) {
  const Vec even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1], even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
  r[0] = aa * bb * d[0] + (d[4] - (aa + bb) * d[2]), r[5] = aa * bb * d[1] + (d[5] - (aa + bb) * d[3]);
  r[1] = even_a + a * odd_a, r[2] = even_a - a * odd_a, r[3] = even_b + b * odd_b, r[4] = even_b - b * odd_b;
}

SB_INLINE void of_filter(const Vec (&g)[3], Vec (&r)[6]) {
  const Vec even_a = kScaleA * (g[0] + aa * g[2]), even_b = kScaleB * (g[0] + bb * g[2]);
  r[0] = kScale0 * g[0], r[5] = g[2];
  r[1] = even_a + kScaleA * a * g[1], r[2] = even_a - kScaleA * a * g[1];
  r[3] = even_b + kScaleB * b * g[1], r[4] = even_b - kScaleB * b * g[1];
}

SB_INLINE void to_output(const Vec (&m)[6], Vec (&y)[4]) {
  const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = m[0] + even_a + even_b, y[1] = a * odd_a + b * odd_b;
  y[2] = aa * even_a + bb * even_b, y[3] = m[5] + aa * a * odd_a + bb * b * odd_b;
}

SB_INLINE void of_output(const Vec (&y)[4], Vec (&m)[6]) {
  const Vec even_a = y[0] + aa * y[2], odd_a = y[1] + aa * y[3], even_b = y[0] + bb * y[2], odd_b = y[1] + bb * y[3];
  m[0] = y[0], m[5] = y[3];
  m[1] = even_a + a * odd_a, m[2] = even_a - a * odd_a, m[3] = even_b + b * odd_b, m[4] = even_b - b * odd_b;
}

SB_INLINE void to_filter(const Vec (&r)[6], Vec (&g)[3]) {
  const Vec even_a = kScaleA * (r[1] + r[2]), even_b = kScaleB * (r[3] + r[4]);
  g[0] = kScale0 * r[0] + even_a + even_b, g[1] = kScaleA * a * (r[1] - r[2]) + kScaleB * b * (r[3] - r[4]);
  g[2] = r[5] + aa * even_a + bb * even_b;
}

// 36 matrices of patches×channels, spaced so that they do not all fall in one cache set.
struct Planes {
  Index pitch, step;
  Scratch<> memory;

  Planes(Index patches, Index channels)
      : pitch(padded(channels)), step(patches * pitch | kLanes), memory(kPlanes * step) {}
  float* at(int plane, Index patch = 0) const { return memory + plane * step + patch * pitch; }
};

// Transforms the Size×Size pixels at (dy, dx) from each patch. Pixels outside the map are zeros.
template <int Size, void (*Transform)(const Vec (&)[Size], Vec (&)[6]), class T>
void read_patches(const Image<T>& map, const Patches& patches, Range block, Index dy, Index dx, const Planes& planes,
                  Index first_row = 0) {
  const Scratch<T> zeros(map.c, T{});
  const Index step = planes.step;
  for (Index patch = block.begin; patch < block.end; ++patch) {
    const auto [image, top, left] = patches.place(patch);
    const T* pixels[Size * Size];
    find_pixels<Size>(map, image, top + dy, left + dx, zeros.data(), pixels);
    float* const to = planes.at(0, first_row + patch - block.begin);
    for_vectors(map.c, [&](Index c, Index lanes) SB_LAMBDA {
      transform<Size, 6, Transform>([&](int i) SB_LAMBDA { return load(pixels[i] + c, lanes); },
                                    [&](int i, Vec value) SB_LAMBDA { store(to + i * step + c, value); });
    });
  }
}

// Also gives each patch's magnitude, from its four corners, whose windows cover all that it reads.
template <class T>
void write_patches(const Planes& planes, const Patches& patches, Range block, const Epilogue epilogue,
                   const Image<T> out, float* magnitudes, Index first_row = 0) {
  const Index step = planes.step;
  for (Index patch = block.begin; patch < block.end; ++patch) {
    const auto [image, top, left] = patches.place(patch);
    const Index first = (image * out.h + top) * out.w + left, rows = std::min<Index>(4, out.h - top),
                columns = std::min<Index>(4, out.w - left);
    const float* const from = planes.at(0, first_row + patch - block.begin);
    Vec magnitude{};
    for (Index c = 0; c < out.c; c += kLanes) {
      const Index lanes = std::min(kLanes, out.c - c);
      const Vec bias = epilogue.bias ? load(epilogue.bias + c, lanes) : Vec{};
      Vec sums[16];
      transform<6, 4, to_output>([&](int i) SB_LAMBDA { return load(from + i * step + c); },
                                 [&](int i, Vec value) SB_LAMBDA { sums[i] = value + bias; });
      const Vec corners = abs(sums[0]) + abs(sums[3]) + abs(sums[12]) + abs(sums[15]);
      magnitude += lane_numbers() < int32_t(lanes) ? corners : Vec{};
      const auto add_skip = [&]() SB_LAMBDA {
        for (Index i = 0; i < rows; ++i)
          for (Index j = 0; j < columns; ++j)
            sums[4 * i + j] += load(epilogue.skip.pixel(first + i * out.w + j) + c, lanes);
      };
      if (epilogue.skip && epilogue.skip_first) add_skip();
      with_activation(epilogue.activation, [&](auto activation) SB_LAMBDA {
#pragma GCC unroll 4
        for (Vec& sum : sums) sum = activate<activation()>(sum);
      });
      if (epilogue.skip && !epilogue.skip_first) add_skip();
      for (Index i = 0; i < rows; ++i)
        for (Index j = 0; j < columns; ++j) store(out.pixel(first + i * out.w + j) + c, sums[4 * i + j], lanes);
    }
    magnitudes[patch] = sum_lanes(magnitude);
  }
}

// False if a patch is not finite, or is over 2^octaves times the geometric mean of those that are not zero.
bool is_even(const float* magnitudes, Index count, Index octaves) {
  // A float's bits are its logarithm, to within 9%, in units of 2^-23; an infinity's and a NaN's are the highest.
  Index sum = 0, nonzero = 0, highest = 0;
  for (Index i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, magnitudes + i, sizeof bits);
    sum += bits, nonzero += bits != 0, highest = std::max<Index>(highest, bits);
  }
  return highest < 0x7f800000 && (!nonzero || highest - sum / nonzero <= octaves << 23);
}

// From one plane of transformed filters to the next. Each is a packed right operand.
Index filter_step_of(Index in_channels, Index out_channels) {
  return round_up(out_channels, panel_width(out_channels)) * in_channels | kLanes;
}

// A row is one input channel of one panel.
void transform_rows(const Right& weights, Index in_channels, Index out_channels, Range rows, float* filters) {
  const Index tap_step = in_channels * weights.step, filter_step = filter_step_of(in_channels, out_channels);
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* const from = weights.from_panel(row / in_channels).from_row(row % in_channels).data;
    const Index width = std::min(weights.width, out_channels - row / in_channels * weights.width);
    float* const to = filters + row * weights.width;
    for (Index c = 0; c < width; c += kLanes)
      transform<3, 6, of_filter>([&](int i) SB_LAMBDA { return load(from + i * tap_step + c); },
                                 [&](int i, Vec value) SB_LAMBDA { store(to + i * filter_step + c, value); });
  }
}

bool is_possible(Shape input, const Stencil& s) {
  return is_plain_3x3(s) && input.c >= std::max<Index>(8, 3 * kLanes / 4) &&
         16 * Patches(input.n, s).count <= 2 * input.n * s.height * s.width;
}

}  // namespace

bool suits_winograd(Shape input, const Stencil& s, Index out_channels) {
  const Index weights = input.c * out_channels;
  return is_possible(input, s) && weights <= 256 * 256 && Patches(input.n, s).count >= (weights > 64 * 64 ? 48 : 24);
}

// Direct products in bf16 are twice as fast, so it takes wide layers, and maps that waste little of their patches.
bool suits_winograd_from_bfloat16(Shape input, const Stencil& s, Index out_channels) {
  return suits_winograd(input, s, out_channels) && std::min(input.c, out_channels) >= 64 &&
         Patches(input.n, s).count >= 192 && 12 * Patches(input.n, s).count <= input.n * s.height * s.width;
}

// With fewer patches, reading filters of four times the size costs more than the products save.
bool suits_transformed_filters(const Image<float>& input, const Stencil& s, Index out_channels) {
  const Index weights = input.c * out_channels, patches = Patches(input.n, s).count;
  return is_possible(input, s) && patches >= 12 && weights >= 64 * 64 && (weights > 128 * 128 || patches < 48);
}

Index transformed_size(Index in_channels, Index out_channels) {
  return kPlanes * filter_step_of(in_channels, out_channels);
}

void transform_filters(const Right& weights, Index in_channels, Index out_channels, float* to) {
  const Index rows = ceil_div(out_channels, weights.width) * in_channels;
  parallel_ranges(rows, 8 * rows * weights.width,
                  [&](Range mine) { transform_rows(weights, in_channels, out_channels, mine, to); });
}

// The threads share each block of patches, and take planes of the product, so that each filter is read by one.
bool convolve_transformed(const Image<float>& input, const Stencil& s, const float* filters, const Epilogue& epilogue,
                          const Image<float>& out) {
  const Patches patches(input.n, s);
  const Index size = ceil_div(patches.count, ceil_div<Index>(patches.count, 72));
  const Index filter_step = filter_step_of(input.c, out.c), plane_bytes = filter_step * Index(sizeof(float));
  const Scratch<> magnitudes(patches.count);
  const Planes inputs(size, input.c), products(size, out.c);
  for_blocks({0, patches.count}, size, [&](Range block) {
    const auto of_block = [&](Range run) { return Range{block.begin + run.begin, block.begin + run.end}; };
    parallel_ranges(block.size(), 32 * block.size() * input.c, [&](Range run) {
      read_patches<6, of_input>(input, patches, of_block(run), s.taps[0].dy, s.taps[0].dx, inputs, run.begin);
    });
    parallel_ranges(kPlanes, block.size() * filter_step, [&](Range planes) {
      for (int plane = int(planes.begin); plane < planes.end; ++plane) {
        const float* const own = filters + plane * filter_step;
        Prefetcher upcoming;
        if (plane + 1 < planes.end) upcoming.add({Index(own) + plane_bytes, Index(own) + 2 * plane_bytes});
        matmul(block.size(), padded(out.c), {inputs.at(plane), inputs.pitch, 1, input.c},
               Right::packed(own, input.c, out.c), {products.at(plane), products.pitch}, &upcoming);
      }
    });
    parallel_ranges(block.size(), 32 * block.size() * out.c, [&](Range run) {
      write_patches(products, patches, of_block(run), epilogue, out, magnitudes, run.begin);
    });
  });
  return is_even(magnitudes, patches.count, kOctaves);
}

template <class T>
bool convolve_winograd(const Image<T>& input, const Stencil& s, const Right& weights, const Epilogue& epilogue,
                       const Image<T>& out) {
  const Patches patches(input.n, s);
  const Index panels = ceil_div(out.c, weights.width), plane_size = panels * input.c * weights.width;
  const Index filter_step = filter_step_of(input.c, out.c);
  // A thread transforms small filters for itself sooner than it fetches them from another core's cache.
  const bool shared = plane_size > 128 * 64;
  const Scratch<> shared_filters(shared ? kPlanes * filter_step : 0);
  if (shared) transform_filters(weights, input.c, out.c, shared_filters);
  const Scratch<> magnitudes(patches.count);
  const Index size = plane_size > 2048 && plane_size <= 4096 && weights.width == 4 * kLanes ? 12 : 24;
  parallel_ranges(patches.count, patches.count * (plane_size + 16 * (input.c + out.c)), [&](Range mine) {
    const Planes inputs(size, input.c), products(size, out.c);
    const Scratch<> own_filters(shared ? 0 : kPlanes * filter_step);
    if (!shared) transform_rows(weights, input.c, out.c, {0, panels * input.c}, own_filters);
    const float* const filters = shared ? shared_filters : own_filters;
    for_blocks(mine, size, [&](Range block) {
      read_patches<6, of_input>(input, patches, block, s.taps[0].dy, s.taps[0].dx, inputs);
      Prefetcher upcoming;
      upcoming.add(input, patches.fresh_pixels(input, {block.end, block.end + size}, 1));
      upcoming.add(out, patches.fresh_pixels(out, block, 0));
      for (int plane = 0; plane < kPlanes; ++plane)
        matmul(block.size(), padded(out.c), {inputs.at(plane), inputs.pitch, 1, input.c},
               Right::packed(filters + plane * filter_step, input.c, out.c), {products.at(plane), products.pitch},
               &upcoming);
      write_patches(products, patches, block, epilogue, out, magnitudes);
    });
  });
  // Gradients are uneven by nature, and end in sums that their largest values decide.
  return is_even(magnitudes, patches.count, s.of_gradient ? 256 : kOctaves);
}

template <class T>
bool winograd_weight_grad(const Image<T>& input, const Stencil& s, const Image<T>& grad, float* weight_grad) {
  const Patches patches(input.n, s);
  const Index pitch = padded(grad.c), plane_step = input.c * pitch | kLanes;
  const Index parts = threads_for(patches.count * (plane_step + 16 * (input.c + grad.c))), size = 32;
  const Scratch<> total(kPlanes * plane_step);
  const PartialSums sums(total, kPlanes * plane_step, parts);
  parallel_parts(parts, [&](Index part) {
    const Planes inputs(size, input.c), grads(size, grad.c);
    for_blocks(share(patches.count, parts, part), size, [&](Range block) {
      read_patches<6, of_input>(input, patches, block, s.taps[0].dy, s.taps[0].dx, inputs);
      read_patches<4, of_output>(grad, patches, block, 0, 0, grads);
      Prefetcher upcoming;
      upcoming.add(input, patches.fresh_pixels(input, {block.end, block.end + size}, 1));
      upcoming.add(grad, patches.fresh_pixels(grad, {block.end, block.end + size}, 0));
      for (int plane = 0; plane < kPlanes; ++plane)
        matmul(input.c, pitch, {inputs.at(plane), 1, inputs.pitch, block.size()},
               Right::row_major(grads.at(plane), pitch, pitch), {sums.of(part) + plane * plane_step, pitch, true},
               &upcoming);
    });
  });
  sums.add_up();
  Vec check{};
  for (Index c = 0; c < input.c; ++c)
    for_vectors(grad.c, [&](Index o, Index lanes) SB_LAMBDA {
      transform<6, 3, to_filter>([&](int i) SB_LAMBDA { return load(total + i * plane_step + c * pitch + o, lanes); },
                                 [&](int i, Vec value) SB_LAMBDA {
                                   store(weight_grad + (i * input.c + c) * grad.c + o, value, lanes);
                                   check += value * 0.0f;
                                 });
    });
  return sum_lanes(check) == 0;
}

template bool convolve_winograd(const Image<float>&, const Stencil&, const Right&, const Epilogue&,
                                const Image<float>&);
template bool convolve_winograd(const Image<BFloat16>&, const Stencil&, const Right&, const Epilogue&,
                                const Image<BFloat16>&);
template bool winograd_weight_grad(const Image<float>&, const Stencil&, const Image<float>&, float*);
template bool winograd_weight_grad(const Image<BFloat16>&, const Stencil&, const Image<BFloat16>&, float*);

}  // namespace sb
