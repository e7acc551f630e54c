// A 1×1 convolution of several channels-last maps as if they were concatenated; a smaller map is first enlarged by
// repeating its pixels. The concatenation only ever exists for a block of pixels, in the cache. Threads take runs of
// pixels.
#include "cpu/filters.h"
#include "cpu/pixel_blocks.h"
#include "cpu/stencil.h"

namespace sb {
namespace {

void SB_KERNEL(joined_conv_forward, const std::vector<Tensor>& parts, const Tensor& weight, const Tensor& bias,
               const Tensor& result, Activation activation, const std::optional<Quantisation>& quantisation) {
  const Quantisation codes = quantisation.value_or(Quantisation{});
  const Map out(result.required(), result.shape(), codes.result_encoding);
  std::vector<Image<float>> maps;
  Index channels = 0;
  for (const Tensor& tensor : parts) {
    const auto& part = maps.emplace_back(Map(tensor, tensor.shape()).words());
    require(tensor.dtype == parts[0].dtype, "the parts must share a dtype");
    require(part.n == out.n && tensor.count() > 0 && out.h % part.h == 0 && out.w % part.w == 0,
            "a part's size does not divide the result's");
    channels += part.c;
  }
  const Filters filters(weight, channels, out.c);
  require(filters.c == channels && filters.h * filters.w == 1, "expected dense 1×1 weights");
  require(result.count() > 0, "the result is empty");
  const Product product = product_for(parts[0].dtype, quantisation);
  require(product == Product::kFloat32 || filters.group(0).is_packed, "expected packed weights");
  const PackedWeights weights(filters.group(0), product);
  const float* const scale = parts[0].dtype == DType::kUInt8 ? codes.scale.dense(out.c) : nullptr;
  const Converter converter{out, {}, scale, bias.dense(out.c), activation, false};
  const bool is_fp32 = product == Product::kFloat32 && out.dtype() == DType::kFloat32;
  const Epilogue epilogue{converter.bias, activation, {}, false, is_fp32 ? nullptr : &converter};
  const Image<float> floats = is_fp32 ? out.words() : Image<float>{out, nullptr, out.c};
  const Index block = std::max<Index>(2, 256 / channels) * kRowMultiple, pitch = padded(channels);
  parallel_ranges(out.pixels(), out.pixels() * (channels + (is_fp32 ? 8 : 24)) * ceil_div(out.c, kLanes) / 2,
                  [&](Range mine) {
                    const Scratch<> joined(block * pitch);
                    for_blocks(mine, block, [&](Range pixels) {
                      Prefetcher upcoming;
                      float* first = joined;
                      for (const Image<float>& part : maps) {
                        const Index down = out.h / part.h, across = out.w / part.w;
                        for (Index pixel = pixels.begin, count; pixel < pixels.end; pixel += count) {
                          const Index x = pixel % out.w;
                          count = std::min(out.w - x, pixels.end - pixel);
                          const float* from = part.pixel(pixel / out.w / down * part.w + x / across);
                          for (Index i = 0, repeat = x % across; i < count; ++i) {
                            copy_floats(first + (pixel - pixels.begin + i) * pitch, from, part.c);
                            if (++repeat == across) repeat = 0, from += part.pitch;
                          }
                        }
                        if (down * across == 1) upcoming.add(part, {pixels.end, pixels.end + block});
                        first += part.c;
                      }
                      epilogue.expect(upcoming, floats, {pixels.end, pixels.end + block});
                      matmul(pixels.size(), out.c, {joined, pitch, 1, channels}, weights,
                             epilogue.at(floats, pixels.begin), &upcoming);
                    });
                  });
}

}  // namespace
}  // namespace sb
