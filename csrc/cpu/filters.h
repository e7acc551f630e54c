// The arguments that ordinary and deformable convolutions share.
#pragma once

#include "cpu/matmul.h"
#include "entry_point.h"
#include "geometry.h"

namespace sb {

// The step along a view's last two axes, flattened into one.
template <class View>
Index flat_step(const View& x) {
  require(!x || x.h == 1 || x.w == 1 || x.h_step == x.w * x.w_step, "expected a contiguous or channels-last tensor");
  return x.w > 1 ? x.w_step : x.h > 1 ? x.h_step : 1;
}

// A tensor whose last two axes flatten into one: contiguous or channels-last weights, offsets and masks.
struct Flat : Strided<float> {
  Index step;

  Flat(const Strided<float>& view) : Strided<float>(view), step(flat_step(view)) {}
  // The number of elements, which must fill their memory with no gaps.
  Index dense_count() const {
    const Index count = data ? pixels() * c : 0;
    require(!count || (n - 1) * n_step + (c - 1) * c_step + (h * w - 1) * step + 1 == count, "expected a dense tensor");
    return count;
  }
  float* at(Index first, Index second, Index position) const {
    return data + first * n_step + second * c_step + position * step;
  }
};

// A convolution's weight, in groups: as torch shapes it, or as `pack_filters` left it, which is
// groups×panels×rows×columns×channels×panel width.
class Filters : public Shape {
 public:
  Filters(const Tensor& weight, Index in_channels, Index out_channels) {
    const bool is_packed = weight.required().rank == 6;
    const Index* const size = weight.sizes;
    static_cast<Shape&>(*this) = is_packed ? Shape{out_channels, size[4], size[2], size[3]} : weight.shape();
    require(c > 0 && n == out_channels && in_channels % c == 0 && in_channels > 0 && n % (in_channels / c) == 0,
            "the weights do not suit the maps' channels");
    is_depthwise = c == 1 && n == in_channels && n > 1;
    groups = is_depthwise ? 1 : in_channels / c;
    if (is_packed) {
      first_ = {nullptr, n / groups, 0, c, 0, h * w, 0, true};
      group_step_ = first_.packed_size();
      require(size[5] == panel_width(first_.columns), "the weights were packed for another processor");
      first_.data = weight.dense(groups * group_step_);
    } else {
      const Flat flat = weight.strided();
      first_ = {flat.data, n / groups, flat.n_step, c, flat.c_step, h * w, flat.step};
      group_step_ = first_.columns * flat.n_step;
    }
  }
  Weights group(Index index) const {
    Weights weights = first_;
    weights.data += index * group_step_;
    return weights;
  }

  bool is_depthwise;
  Index groups;  // 1 if it is depthwise

 private:
  Weights first_;
  Index group_step_;
};

// What a convolution needs beside its maps, if any is in 8 bits. `scale` turns each channel's integer sum into its
// value.
struct Quantisation {
  SB_FIELDS(Tensor input_encoding, skip_encoding, result_encoding, scale; bool use_vnni);
};

// How a dense layer multiplies its input's words.
inline Product product_for(DType input, const std::optional<Quantisation>& quantisation) {
  if (input != DType::kUInt8) return input == DType::kBFloat16 ? Product::kBFloat16 : Product::kFloat32;
  require(quantisation && quantisation->scale, "an 8-bit input needs a scale");
  return quantisation->use_vnni ? Product::kInt8 : Product::kInt8InPairs;
}

}  // namespace sb
