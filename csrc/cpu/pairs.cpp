#include "cpu/pairs.h"

#include "cpu/bfloat16.h"

namespace sb {
namespace {

bool needs_pairing(const Weights& w, Product product) { return product == Product::kBFloat16 && !w.is_packed; }

Weights paired(const Weights& w) {
  return {nullptr, w.columns, 0, ceil_div<Index>(w.inner_count, 2), 0, w.outer_count};
}

// Pairs the rows within each of a panel's runs of `rows`. With one run, the words may replace the floats.
void pair_panels(const Right& floats, Index columns, Index runs, Index rows, float* to, Index panel_step) {
  const Index width = floats.width, panels = ceil_div(columns, width), run_step = ceil_div<Index>(rows, 2) * width;
  parallel_ranges(panels * runs, panels * runs * rows * width / 4, [&](Range tasks) {
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index panel = task / runs, run = task % runs;
      pair_rows(floats.from_panel(panel).from_row(run * rows).data, floats.step, rows,
                std::min(width, columns - panel * width), to + panel * panel_step + run * run_step, width);
    }
  });
}

}  // namespace

RoundedWeights::RoundedWeights(const Weights& w, Product product)
    : words_(needs_pairing(w, product) ? paired(w).packed_size() : 0), packed_(w, product), right_(packed_) {
  if (!needs_pairing(w, product)) return;
  require(kHasBFloat16, "this processor has no instructions for that product");
  right_ = Right::packed(words_, paired(w).depth(), w.columns), right_.product = product;
  pair_panels(packed_, w.columns, w.outer_count, w.inner_count, words_, right_.panel_step);
}

Right pack_rounded(const Weights& weights, Product product, float* to) {
  Right right = pack(weights, to);
  right.product = product;
  if (product == Product::kBFloat16) pair_panels(right, weights.columns, 1, weights.depth(), to, right.panel_step);
  return right;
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
