// BatchNorm's statistics: each channel's mean and biased variance, accurate however large the mean is.
#pragma once

#include <vector>

#include "cpu/simd.h"
#include "entry_point.h"

namespace sb {

// Its mean and variance are None where it uses the batch's.
struct BatchNorm {
  SB_FIELDS(Tensor weight, bias, mean, variance; float eps);
};

// Give each thread its own.
class Moments {
 public:
  explicit Moments(Index channels) : mean_(channels), squares_(channels) {}
  // Takes in `count` pixels in fp32 or bf16 that lie `pitch` apart. A few hundred at a time hide the cost of a call.
  template <class T>
  void add(const T* pixels, Index count, Index pitch);
  // Merges the parts in order, into the first, and writes the outcome.
  static void write(std::vector<Moments>& parts, float* mean, float* variance);

 private:
  void merge(const Moments& other);
  void merge_channel(Index channel, double before, double count, double mean, double squares);
  double count_ = 0;
  std::vector<double> mean_, squares_;  // the sum of squared distances from the mean
};

}  // namespace sb
