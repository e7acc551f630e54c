// Copies between layouts.
#pragma once

#include "cpu/simd.h"

namespace sb {

struct Axis {
  Index size, from_step, to_step;
};

// Copies a three-dimensional block on the calling thread. It is fast when each side has an axis of step 1.
void reformat_block(const float* from, float* to, Axis a, Axis b, Axis c = {1, 0, 0});

}  // namespace sb
