// The epilogue of a product whose operands or result are not in fp32.
#pragma once

#include "cpu/activation.h"
#include "cpu/formats.h"

namespace sb {

// out = activation(sums·scale + bias) + skip, or activation(sums·scale + bias + skip). Only integer sums have a scale.
struct Converter {
  Map out, skip;
  const float *scale, *bias;
  Activation activation;
  bool skip_first;

  // `sums` is pixels×channels, with rows `pitch` apart that can be read in whole vectors.
  void operator()(const float* sums, Index pitch, Range pixels, Range channels) const;
  Converter channels(Range run) const {
    const auto from = [&](const float* values) { return values ? values + run.begin : nullptr; };
    return {out.channels(run), skip.channels(run), from(scale), from(bias), activation, skip_first};
  }
};

}  // namespace sb
