// Dense 3×3 convolution at stride 1 with 4/9 of the products, all in bf16: Winograd's F(2×2, 3×3). Its transforms only
// add and subtract, so rounding them costs under twice a direct sum's error, and no value reaches an output whose
// window does not hold it. Threads take runs of patches, a cache-sized block at a time.
#include "cpu/bfloat16.h"
#include "cpu/conv/patches.h"
#include "cpu/filters.h"
#include "cpu/rounded_products.h"

namespace sb {
namespace {

using Patches = PatchesOf<2>;
constexpr int kPlanes = 16;

SB_INLINE void of_input(const Vec (&d)[4], Vec (&r)[4]) {
  r[0] = d[0] - d[2], r[1] = d[1] + d[2], r[2] = d[2] - d[1], r[3] = d[1] - d[3];
}

SB_INLINE void to_output(const Vec (&m)[4], Vec (&y)[2]) { y[0] = m[0] + m[1] + m[2], y[1] = m[1] - m[2] - m[3]; }

// A patch's words become one word for each plane, `step` apart.
SB_INLINE void read_patch(const float* const* pixels, Index words, float* to, Index step) {
  for_vectors(words, [&](Index c, Index lanes) SB_LAMBDA {
    const auto word = [&](int i) SB_LAMBDA { return Bits(load(pixels[i] + c, lanes)); };
    Vec first[kPlanes];
    transform<4, 4, of_input>([&](int i) SB_LAMBDA { return Vec(word(i) << 16); },
                              [&](int i, Vec value) SB_LAMBDA { first[i] = value; });
    transform<4, 4, of_input>([&](int i) SB_LAMBDA { return Vec(word(i) & 0xffff0000); },
                              [&](int i, Vec second)
                                  SB_LAMBDA { store(to + i * step + c, pairs_interleaved(first[i], second)); });
  });
}

void convolve(const Image<float>& words, const Stencil& s, const Right& planes, const Converter& converter) {
  const Patches patches(words.n, s);
  const Index channels = converter.out.c, pitch = padded(words.c), width = planes.width;
  const Index size = kRowMultiple * (width < 4 * kLanes ? 4 : 2);
  const Index input_step = spread_pitch(size * pitch), product_step = spread_pitch(size * width);
  parallel_ranges(patches.count, patches.count * (8 * words.c + 64) * ceil_div(channels, kLanes), [&](Range mine) {
    const Scratch<> zeros(words.c, 0.0f), inputs(kPlanes * input_step), products(kPlanes * product_step);
    const Scratch<> sums(4 * size * width);
    for_blocks(mine, size, [&](Range block) {
      for_groups(block, patches.across, [&](Index, Range run) {
        const auto [image, top, left] = patches.place(run.begin);
        for (Index i = 0; i < run.size(); ++i) {
          const float* pixels[kPlanes];
          find_pixels<4>(words, image, top + s.taps[0].dy, left + 2 * i + s.taps[0].dx, zeros.data(), pixels);
          read_patch(pixels, words.c, inputs + (run.begin - block.begin + i) * pitch, input_step);
        }
      });
      Prefetcher upcoming;
      upcoming.add(words, patches.fresh_pixels(words, {block.end, block.end + size}, 1));
      upcoming.add(converter.out.addresses(patches.fresh_pixels(converter.out, block, 0)));
      for_blocks({0, channels}, width, [&](Range panel) {
        for (int plane = 0; plane < kPlanes; ++plane)
          matmul(block.size(), padded(panel.size()), {inputs + plane * input_step, pitch, 1, words.c},
                 planes.from_panel(panel.begin / width).from_row(plane * words.c),
                 {products + plane * product_step, width}, &upcoming);
        for_groups(block, patches.across, [&](Index, Range run) {
          const Index row_step = 2 * run.size() * width;
          for (Index i = 0; i < run.size(); ++i)
            for (Index c = 0; c < panel.size(); c += kLanes) {
              const float* const from = products + (run.begin - block.begin + i) * width + c;
              float* const to = sums + 2 * i * width + c;
              transform<4, 2, to_output>([&](int k) SB_LAMBDA { return load(from + k * product_step); },
                                         [&](int k, Vec value)
                                             SB_LAMBDA { store(to + k / 2 * row_step + k % 2 * width, value); });
            }
          const auto [image, top, left] = patches.place(run.begin);
          for (Index y = top; y < std::min(top + 2, s.height); ++y) {
            const Index first = (image * s.height + y) * s.width + left;
            converter(sums + (y - top) * row_step, width, {first, first + std::min(2 * run.size(), s.width - left)},
                      panel);
          }
        });
      });
    });
  });
}

// As `conv_forward`, on a bf16 input. `weight` is the transformed filters, packed as those of a 4×4 convolution.
void SB_KERNEL(winograd_conv_forward, const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& skip,
               const Tensor& result, Activation activation, bool skip_first, const Window& window,
               const Quantisation& quantisation) {
  require(input.required().dtype == DType::kBFloat16 && kHasBFloat16, "expected bf16, on a processor that has it");
  const Image<float> words = Map(input, input.shape()).words();
  const Filters planes(weight, words.c, result.required().shape().c);
  require(planes.group(0).is_packed && planes.c == words.c && planes.h == 4 && planes.w == 4,
          "expected packed, dense 4×4 weights");
  const WindowAxes axes(window, 3, 3);
  const Shape shape = axes.output(words, planes.n);
  const Stencil stencil = Stencil::forward(axes.y, axes.x, shape);
  require(is_plain_3x3(stencil), "expected a stride and a dilation of 1");
  convolve(words, stencil, PackedWeights(planes.group(0), Product::kBFloat16),
           {Map(result, shape, quantisation.result_encoding), Map(skip, shape, quantisation.skip_encoding), nullptr,
            bias.dense(shape.c), activation, skip_first});
}

}  // namespace
}  // namespace sb
