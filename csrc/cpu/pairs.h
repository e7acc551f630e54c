// The bf16 products of training, whose words are paired in the call. A convolution sums over channels, so its weights
// are paired by those. Its weights' gradient sums over pixels, so the two halves of the batch are paired.
#pragma once

#include "cpu/matmul.h"

namespace sb {

// fp32 weights as the right operand of a product. In bf16 an odd last inner index is paired with a zero.
class RoundedWeights {
 public:
  RoundedWeights(const Weights& weights, Product product);
  operator const Right&() const { return right_; }

 private:
  const Scratch<> words_;
  const PackedWeights packed_;
  Right right_;
};

// As `pack`. In bf16 all the rows are paired in order, so a pair may straddle two outer indices.
Right pack_rounded(const Weights& weights, Product product, float* to);

// The shape of a bf16 map with its images in pairs. It has no data: `read_pairs` gives that.
inline Image<float> in_pairs(Shape map) { return {{ceil_div<Index>(map.n, 2), map.c, map.h, map.w}, nullptr, map.c}; }

// A word for each channel of these pixels of in_pairs(map). An odd image is paired with zeros.
void read_pairs(const Map& map, Range pixels, float* to, Index pitch);

}  // namespace sb
