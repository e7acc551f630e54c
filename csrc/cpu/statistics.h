// BatchNorm's statistics: each channel's mean and biased variance, accurate however large the mean is.
#pragma once

#include <vector>

#include "cpu/simd.h"

namespace sb {

// Give each thread its own, and merge them in order.
class Moments {
 public:
  explicit Moments(Index channels) : mean_(channels), squares_(channels) {}
  // Takes in `count` pixels that lie `pitch` apart. A few hundred at a time hide the cost of a call.
  void add(const float* pixels, Index count, Index pitch);
  void merge(const Moments& other);
  void write(float* mean, float* variance) const;

 private:
  void merge_channel(Index channel, double before, double count, double mean, double squares);
  double count_ = 0;
  std::vector<double> mean_, squares_;  // the sum of squared distances from the mean
};

}  // namespace sb
