#include "cpu/pairs.h"

#include "cpu/bfloat16.h"

namespace sb {
namespace {

bool needs_pairing(const Weights& w, Product product) { return product == Product::kBFloat16 && !w.is_packed; }

Weights paired(const Weights& w) {
  return {nullptr, w.columns, 0, ceil_div<Index>(w.inner_count, 2), 0, w.outer_count};
}

}  // namespace

RoundedWeights::RoundedWeights(const Weights& w, Product product)
    : words_(needs_pairing(w, product) ? paired(w).packed_size() : 0), packed_(w, product), right_(packed_) {
  if (!needs_pairing(w, product)) return;
  require(kHasBFloat16, "this processor has no instructions for that product");
  const Right floats = packed_;
  const Index pairs = paired(w).inner_count, width = floats.width;
  right_ = Right::packed(words_, paired(w).depth(), w.columns), right_.product = product;
  parallel_ranges(ceil_div(w.columns, width) * w.outer_count, w.packed_size() / 4, [&](Range tasks) {
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index panel = task / w.outer_count, columns = std::min(width, w.columns - panel * width);
      const float* from = floats.from_panel(panel).from_row(task % w.outer_count * w.inner_count).data;
      pair_rows(from, floats.step, w.inner_count, columns, words_ + task * pairs * width, width);
    }
  });
}

void read_pairs(const Map& map, Range pixels, float* to, Index pitch) {
  map.with_values([&](const auto* values) {
    if constexpr (std::is_same_v<decltype(values), const BFloat16*>) {
      const Index half = in_pairs(map).pixels(), step = map.pitch(), apart = half * step;
      const Index first_alone = std::clamp(map.pixels() - half, pixels.begin, pixels.end);
      const auto read = [&](Range run, bool alone) SB_LAMBDA {
        const bool is_dense = step == map.c && pitch == map.c;
        const Index rows = is_dense ? 1 : run.size(), width = is_dense ? run.size() * map.c : map.c;
        const uint16_t* from = &values->bits + run.begin * step;
        float* words = to + (run.begin - pixels.begin) * pitch;
        for (Index row = 0; row < rows; ++row, from += step, words += pitch)
          for_vectors(width, [&](Index i, Index lanes) SB_LAMBDA {
            const Bits second = alone ? Bits{} : load_integers(from + apart + i, lanes) << 16;
            store(words + i, Vec(load_integers(from + i, lanes) | second), lanes);
          });
      };
      read({pixels.begin, first_alone}, false), read({first_alone, pixels.end}, true);
    } else {
      require(false, "expected a map in bf16");
    }
  });
}

}  // namespace sb
