#include "cpu/matmul.h"

#include "cpu/parallel.h"
#include "cpu/reorder.h"

namespace sb {
namespace {

// Rows of a register tile that is `vectors` wide. Each row also takes a general register for its address.
constexpr int tile_rows(int vectors) {
  if (kRegisters == 32) return vectors == 4 ? 6 : 8;
  return vectors == 2 ? 6 : 8;
}

// One register tile, without the activation. Rows past `rows` repeat the last one and are not stored.
template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(Index first, Index rows, Index last_lanes, const Left& left,
                                             const Right& panel, const Result& result) {
  const auto lanes = [&](int v) SB_LAMBDA { return v == Vectors - 1 ? last_lanes : kLanes; };
  const float* row[Rows];
  Vec sums[Rows][Vectors];
  const float* right = panel.data;
  const Index right_step = panel.step;
  SB_UNROLL for (int r = 0; r < Rows; ++r) {
    const Index i = first + std::min<Index>(r, rows - 1);
    row[r] = left.data + (left.rows ? left.rows[i] : i * left.row_step);
  }
  SB_UNROLL for (int v = 0; v < Vectors; ++v) {
    const Vec start = result.bias && !result.accumulate ? load(result.bias + v * kLanes, lanes(v)) : Vec{};
    SB_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = start;
  }
  const Index step = left.step, span = left.depth * step;
  for (Index s = 0; s < left.segment_count && span; ++s) {
    Index k = left.segments ? left.segments[s] : 0;
    const Index end = k + span;
    if (panel.segments) right = panel.data + panel.segments[s] * right_step;
    do {
      Vec weights[Vectors];
      SB_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load(right + v * kLanes);
      SB_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec value = splat(row[r][k]);
        SB_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] += value * weights[v];
      }
      right += right_step;
    } while ((k += step) != end);
  }
  const Result out = result;
  SB_UNROLL for (int r = 0; r < Rows; ++r)
    if (r < rows) {
      float* const start = out.data + (out.rows ? out.rows[first + r] : (first + r) * out.row_step);
      SB_UNROLL for (int v = 0; v < Vectors; ++v) {
        float* const to = start + v * kLanes;
        store(to, out.accumulate ? sums[r][v] + load(to, lanes(v)) : sums[r][v], lanes(v));
      }
    }
}

}  // namespace

void finish(Index first, Index rows, Index columns, Result result) {
  if (result.activation == Activation::kNone && !result.skip) return;
  with_activation(result.activation, [&](auto activation) SB_LAMBDA {
    for_vectors(columns, [&](Index c, Index lanes) SB_LAMBDA {
      for (Index r = first; r < first + rows; ++r) {
        float* const to = result.data + r * result.row_step + c;
        Vec value = activate<activation()>(load(to, lanes));
        if (result.skip) value += load(result.skip + r * result.skip_step + c, lanes);
        store(to, value, lanes);
      }
    });
  });
}

void matmul(Index rows, Index columns, const Left& left, const Right& right, const Result& result, Prefetcher* upcoming) {
  Right panel = right;
  for (Index column = 0; column < columns; column += right.width, panel = panel.from_panel(1)) {
    const Index width = std::min(right.width, columns - column);
    Result part = result;
    part.data += column;
    if (part.bias) part.bias += column;
    if (part.skip) part.skip += column;
    with_constant<kPanelVectors>(ceil_div(width, kLanes), [&](auto vectors) {
      constexpr int kRows = tile_rows(vectors());
      const Index last_lanes = width - (vectors() - 1) * kLanes;
      for (Index block = 0; block < rows; block += kRowMultiple) {
        const Index end = std::min(rows, block + kRowMultiple);
        for (Index first = block; first < end; first += kRows) {
          const auto tile = end - first > kRows / 2 ? multiply_tile<kRows, vectors()> : multiply_tile<kRows / 2, vectors()>;
          if (upcoming) upcoming->advance(left.depth * left.segment_count * kRows * vectors() / 2);
          tile(first, std::min<Index>(kRows, end - first), last_lanes, left, panel, part);
        }
        finish(block, end - block, width, part);
      }
    });
  }
}

Right pack(const Weights& w, float* to) {
  const Right packed = Right::packed(to, w.depth(), w.columns);
  const Index panels = ceil_div(w.columns, packed.width);
  // A task is a run of inner indices in one panel.
  const Index run = w.inner_step == 1 ? 4 * kLanes : kLanes, runs = ceil_div(w.inner_count, run);
  parallel_ranges(panels * runs, w.packed_size() / 2, [&](Range tasks) {
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index panel = task / runs, inner = task % runs * run, count = std::min(run, w.inner_count - inner);
      const Index width = std::min(packed.width, w.columns - panel * packed.width);
      float* const block = to + panel * packed.panel_step + inner * packed.step;
      const Index outer_step = w.inner_count * packed.step;
      if (width % kLanes)
        for (Index outer = 0; outer < w.outer_count; ++outer)
          for (Index i = 0; i < count; ++i) store(block + outer * outer_step + i * packed.step + padded(width) - kLanes, Vec{});
      reorder(w.data + panel * packed.width * w.column_step + inner * w.inner_step, block,
              {w.outer_count, w.outer_step, outer_step}, {count, w.inner_step, packed.step}, {width, w.column_step, 1});
    }
  });
  return packed;
}

}  // namespace sb
