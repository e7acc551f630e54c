// From a map's sums to ECA's gates: shared by ECA itself and the Sobel stem.
#pragma once

#include "binding.h"

namespace sb {

// totals = factor × the sum, taken in order and in double, of `parts` rows of `channels`.
void add_parts(const float* sums, Index parts, Index channels, double factor, float* totals);

// gates = σ(the zero-padded convolution of the means with `size` weights).
void channel_gates(const float* means, Index channels, const float* weights, Index size, float* gates);

}  // namespace sb
