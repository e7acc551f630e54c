#include "cpu/formats.h"

#include "cpu/matmul.h"
#include "entry_point.h"

namespace sb {

Map::Map(const Tensor& tensor, Shape shape, const Tensor& encoding) : Shape(shape), dtype_(tensor.dtype) {
  const auto take = [&](auto image) { data_ = image.data, pitch_ = image.pitch; };
  if (dtype_ == DType::kUInt8) take(tensor.image<uint8_t>(shape));
  else if (dtype_ == DType::kBFloat16) take(tensor.image<BFloat16>(shape));
  else take(tensor.image<float>(shape));
  if ((steps_ = encoding.dense(2 * c))) zeros_ = steps_ + c;
}

Map Map::channels(Range run) const {
  Map part = *this;
  part.c = run.size();
  if (data_) part.data_ = static_cast<char*>(data_) + run.begin * value_bytes();
  if (steps_) part.steps_ += run.begin, part.zeros_ += run.begin;
  return part;
}

Image<float> Map::words() const {
  const Index size = value_bytes();
  require((c * size | pitch_ * size | Index(data_)) % 4 == 0, "a map's pixels must be whole, aligned 32-bit words");
  return {{n, c * size / 4, h, w}, static_cast<float*>(data_), pitch_ * size / 4};
}

void Map::encode_zeros(float* to) const {
  with_values([&](auto* values) SB_LAMBDA {
    for_vectors(c, [&](Index i, Index lanes) SB_LAMBDA {
      encode(reinterpret_cast<decltype(values)>(to) + i, Vec{}, lanes, encoding(i, lanes));
    });
  });
}

void Map::read(Range pixels, float* to, Index pitch) const {
  with_values([&, own = pitch_](const auto* values) SB_LAMBDA {
    for_vectors(c, [&](Index i, Index lanes) SB_LAMBDA {
      const Encoding codes = encoding(i, lanes);
      for (Index p = 0; p < pixels.size(); ++p)
        store(to + p * pitch + i, decode(values + (pixels.begin + p) * own + i, lanes, codes), lanes);
    });
  });
}

void Map::write(Range pixels, const float* from, Index pitch) const {
  with_values([&, own = pitch_](auto* values) SB_LAMBDA {
    for_vectors(c, [&](Index i, Index lanes) SB_LAMBDA {
      const Encoding codes = encoding(i, lanes);
      for (Index p = 0; p < pixels.size(); ++p)
        encode(values + (pixels.begin + p) * own + i, load(from + p * pitch + i, lanes), lanes, codes);
    });
  });
}

Range Map::addresses(Range run) const {
  const auto at = [&](Index pixel) {
    return Index(data_) + std::clamp<Index>(pixel, 0, pixels()) * pitch_ * value_bytes();
  };
  return pitch_ > 2 * c ? Range{0, 0} : Range{at(run.begin), at(run.end)};
}

namespace {

constexpr Index kFew = 4;

constexpr int pick_pixels_of_three(int i) { return i % kFew < 3 ? i / kFew * 3 + i % kFew : kLanes; }
template <int Half>
constexpr int pick_in_turns(int i) {
  return i % 2 * kLanes + Half * kLanes / 2 + i / 2;
}

// An image of a few channels, in planes or with three dense ones, as pixels of four. A vector holds several pixels.
template <class T>
void convert_image(const Strided<T>& in, const Map& out) {
  const Encoding four = out.encoding(0, kFew);
  Encoding codes;
  for (Index i = 0; i < kLanes; ++i)
    codes.inverse_step[i] = four.inverse_step[i % kFew], codes.zero[i] = four.zero[i % kFew];
  parallel_ranges(in.n * in.h, 2 * in.pixels(), [&](Range rows) {
    out.with_values([&](auto* values) SB_LAMBDA {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const T* const from = in.at(row / in.h, 0, row % in.h, 0);
        auto* const to = values + row * in.w * kFew;
        if (in.w_step == 3) {
          for_vectors(in.w * kFew, [&](Index i, Index lanes) SB_LAMBDA {
            const Vec pixels =
                shuffle<pick_pixels_of_three>(decode(from + i / kFew * 3, lanes / kFew * 3, codes), Vec{});
            encode(to + i, pixels, lanes, codes);
          });
          continue;
        }
        for_vectors(in.w, [&](Index x, Index lanes) SB_LAMBDA {
          Vec v[kFew];
          SB_UNROLLED_FOR (Index c = 0; c < kFew; ++c)
            v[c] = c < in.c ? decode(from + c * in.c_step + x, lanes, codes) : Vec{};
          SB_UNROLLED_FOR (int stage = 0; stage < 2; ++stage) {
            const Vec a = v[0], b = v[1], c = v[2], d = v[3];
            v[0] = shuffle<pick_in_turns<0>>(a, c), v[1] = shuffle<pick_in_turns<1>>(a, c);
            v[2] = shuffle<pick_in_turns<0>>(b, d), v[3] = shuffle<pick_in_turns<1>>(b, d);
          }
          SB_UNROLLED_FOR (Index k = 0; k < kFew; ++k)
            if (const Index left = lanes * kFew - k * kLanes; left > 0)
              encode(to + x * kFew + k * kLanes, v[k], std::min(kLanes, left), codes);
        });
      }
    });
  });
}

// A map in another format. The result may have more channels, which get zeros.
void SB_KERNEL(convert, const Tensor& input, const Tensor& input_encoding, const Tensor& result,
               const Tensor& result_encoding) {
  const Shape shape = input.shape();
  const Map out(result.required(), {shape.n, result.shape().c, shape.h, shape.w}, result_encoding);
  require(out.c >= shape.c && input.count() > 0, "the result has too few channels, or the input is empty");
  const Index* const steps = input.strides;
  if (out.c == kFew && out.pitch() == kFew && (steps[3] == 1 || (steps[3] == 3 && shape.c == 3 && steps[1] == 1))) {
    if (input.dtype == DType::kFloat32) return convert_image(input.strided(), out);
    if (input.dtype == DType::kBFloat16) return convert_image(input.strided<BFloat16>(), out);
  }
  const Map in(input, shape, input_encoding);
  const Index block = std::max<Index>(16, 4096 / out.c);
  parallel_ranges(in.pixels(), 4 * in.pixels() * ceil_div(out.c, kLanes), [&](Range mine) {
    const Scratch<> values(block * out.c);
    if (out.c > in.c) zero_floats(values, block * out.c);
    for_blocks(mine, block, [&](Range pixels) {
      if (in.dtype() == DType::kFloat32 && in.c == out.c)
        return out.write(pixels, in.words().pixel(pixels.begin), in.pitch());
      in.read(pixels, values, out.c), out.write(pixels, values, out.c);
    });
  });
}

Index SB_KERNEL(has_product, Product product) {
  const bool found[] = {true, kHasBFloat16, kHasVnni, kHasPairs};
  return size_t(product) < std::size(found) && found[size_t(product)];
}

}  // namespace
}  // namespace sb
