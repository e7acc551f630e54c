#include "cpu/matmul.h"

#include "cpu/parallel.h"
#include "cpu/reformat.h"

namespace sb {
namespace {

// Rows of a register tile that is `vectors` wide. Each row also takes a general register for its address.
constexpr int tile_rows(Product product, int vectors) {
  if (kRegisters == 32) return vectors == 4 ? 6 : 8;
  if (vectors == 2) return product == Product::kInt8InPairs ? 4 : 6;
  return 8;
}

// sums + the products of each lane's words.
template <Product P>
SB_INLINE Vec add_products(Vec sums, Vec left, Vec right) {
  if constexpr (P == Product::kFloat32) return sums + left * right;
#if defined(__AVX512F__)
  if constexpr (P == Product::kBFloat16) asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
  if constexpr (P == Product::kInt8) asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
  if constexpr (P == Product::kInt8InPairs) {
    const __m512i pairs = _mm512_maddubs_epi16(__m512i(left), __m512i(right));
    sums = Vec(IntVec(sums) + IntVec(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))));
  }
#elif defined(__AVX2__)
  if constexpr (P == Product::kInt8) asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right));
  if constexpr (P == Product::kInt8InPairs) {
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(left), __m256i(right));
    sums = Vec(IntVec(sums) + IntVec(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  }
#endif
  return sums;
}

// Every lane gets the word's bits, whatever number they would be.
template <Product P>
SB_INLINE Vec splat_word(const float* word) {
  if constexpr (P == Product::kFloat32) return splat(*word);
  uint32_t bits;
  std::memcpy(&bits, word, sizeof bits);
  return Vec(Bits{} + bits);
}

// A run of whole register tiles, without the activation. A last tile that is not full repeats its last row.
template <Product P, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tiles(Range rows, Index last_lanes, const Left& left, const Right& panel,
                                              const Result& out, Prefetcher* upcoming) {
  const auto lanes = [&](int v) SB_LAMBDA { return v == Vectors - 1 ? last_lanes : kLanes; };
  const Index step = left.step, span = left.depth * step, right_step = panel.step;
  for (Index first = rows.begin; first < rows.end; first += Rows) {
    constexpr Index kFetched = 2 * Rows * Vectors;  // bytes in a step: about what memory delivers in that time
    Index fetch = upcoming ? upcoming->take(left.depth * left.segment_count * kFetched) : 0;
    const Index count = rows.end - first;
    const float* row[Rows];
    Vec sums[Rows][Vectors];
    SB_UNROLLED_FOR (int r = 0; r < Rows; ++r) {
      const Index i = first + (count >= Rows ? r : std::min<Index>(r, count - 1));
      row[r] = left.data + (left.rows ? left.rows[i] : i * left.row_step);
      keep_in_register(row[r]);
    }
    SB_UNROLLED_FOR (int v = 0; v < Vectors; ++v) {
      const Vec start = out.bias && !out.accumulate ? load(out.bias + v * kLanes, lanes(v)) : Vec{};
      SB_UNROLLED_FOR (int r = 0; r < Rows; ++r) sums[r][v] = start;
    }
    // A bf16 product takes so long that a narrow tile needs a second set of sums, for every other step.
    constexpr bool kInTurns = P == Product::kBFloat16 && Vectors == 1;
    [[maybe_unused]] Vec others[Rows][Vectors] = {};
    const float* right = panel.data;
    for (Index s = 0; s < left.segment_count && span; ++s) {
      Index k = left.segments ? left.segments[s] : 0;
      const Index end = k + span;
      if (panel.segments) right = panel.data + panel.segments[s] * right_step;
      const auto multiply = [&](Vec(&sums)[Rows][Vectors]) SB_LAMBDA {
        Vec weights[Vectors];
        SB_UNROLLED_FOR (int v = 0; v < Vectors; ++v) weights[v] = load(right + v * kLanes);
        SB_UNROLLED_FOR (int r = 0; r < Rows; ++r) {
          const Vec value = splat_word<P>(row[r] + k);
          SB_UNROLLED_FOR (int v = 0; v < Vectors; ++v) sums[r][v] = add_products<P>(sums[r][v], value, weights[v]);
        }
        right += right_step, k += step;
        keep_in_register(k);
      };
      if constexpr (kInTurns) {
        if (left.depth % 2) multiply(sums);
        while (k != end) {
          multiply(others), multiply(sums);
          if (fetch) __builtin_prefetch(reinterpret_cast<void*>(fetch), 0, 2), fetch += 2 * kFetched;
        }
      } else if (fetch) {
        do multiply(sums), __builtin_prefetch(reinterpret_cast<void*>(fetch), 0, 2), fetch += kFetched;
        while (k != end);
      } else {
        do multiply(sums);
        while (k != end);
      }
    }
    if constexpr (kInTurns) {
      SB_UNROLLED_FOR (int r = 0; r < Rows; ++r) sums[r][0] += others[r][0];
    }
    const auto put = [&, data = out.data, listed = out.rows, row_step = out.row_step](bool accumulate, Index valid,
                                                                                      auto lanes) SB_LAMBDA {
      SB_UNROLLED_FOR (int r = 0; r < Rows; ++r)
        if (r < valid) {
          float* const to = data + (listed ? listed[first + r] : (first + r) * row_step);
          SB_UNROLLED_FOR (int v = 0; v < Vectors; ++v)
            store(to + v * kLanes, accumulate ? sums[r][v] + load(to + v * kLanes, lanes(v)) : sums[r][v], lanes(v));
        }
    };
    const auto whole = [](int) SB_LAMBDA { return kLanes; };
    if (count < Rows || last_lanes < kLanes) put(out.accumulate, count, lanes);
    else if (out.accumulate) put(true, Rows, whole);
    else put(false, Rows, whole);
  }
}

template <Product P, int Vectors>
void multiply_panel(Range rows, Index width, const Left& left, const Right& panel, const Result& out,
                    Prefetcher* upcoming) {
  constexpr int kRows = tile_rows(P, Vectors);
  const Index last_lanes = width - (Vectors - 1) * kLanes, spare = rows.size() % kRows;
  const Index split = spare > kRows / 2 ? rows.end : rows.end - spare;
  multiply_tiles<P, kRows, Vectors>({rows.begin, split}, last_lanes, left, panel, out, upcoming);
  if (split < rows.end)
    multiply_tiles<P, kRows / 2, Vectors>({split, rows.end}, last_lanes, left, panel, out, upcoming);
}

using PanelFunction = decltype(&multiply_panel<Product::kFloat32, 1>);

PanelFunction panel_function(Product product, Index width) {
  PanelFunction function = nullptr;
  with_constant<kPanelVectors>(ceil_div(width, kLanes), [&](auto vectors) {
    if (product == Product::kFloat32) function = multiply_panel<Product::kFloat32, vectors()>;
#ifdef __AVX512F__
    if (product == Product::kBFloat16 && kHasBFloat16) function = multiply_panel<Product::kBFloat16, vectors()>;
#endif
#ifdef __AVX2__
    if (product == Product::kInt8 && kHasVnni) function = multiply_panel<Product::kInt8, vectors()>;
    if (product == Product::kInt8InPairs) function = multiply_panel<Product::kInt8InPairs, vectors()>;
#endif
  });
  require(function, "this processor has no instructions for that product");
  return function;
}

}  // namespace

void finish(Index first, Index rows, Index columns, Result result) {
  if (result.activation == Activation::kNone && !result.skip) return;
  if (columns % kLanes && result.row_step == columns && (!result.skip || result.skip_step == columns)) {
    // As one long row, since a part-filled vector stalls on the store of the row before it.
    result.data += first * columns;
    if (result.skip) result.skip += first * columns;
    first = 0, columns *= rows, rows = 1;
  }
  with_activation(result.activation, [&](auto activation) SB_LAMBDA {
    for_vectors(columns, [&](Index c, Index lanes) SB_LAMBDA {
      for (Index r = first; r < first + rows; ++r) {
        float* const to = result.data + r * result.row_step + c;
        Vec value = load(to, lanes);
        if (result.skip) {
          const Vec skip = load(result.skip + r * result.skip_step + c, lanes);
          value = result.skip_first ? activate<activation()>(value + skip) : activate<activation()>(value) + skip;
        } else {
          value = activate<activation()>(value);
        }
        store(to, value, lanes);
      }
    });
  });
}

void matmul(Index rows, Index columns, const Left& left, const Right& right, const Result& result,
            Prefetcher* upcoming) {
  Right panel = right;
  for (Index column = 0; column < columns; column += right.width, panel = panel.from_panel(1)) {
    const Index width = std::min(right.width, columns - column);
    const PanelFunction multiply = panel_function(right.product, width);
    if (result.converter) {
      constexpr Index kTileRows = 8 * kRowMultiple;  // of one vector each
      Vec tile[kTileRows];
      float* const sums = reinterpret_cast<float*>(tile);
      const Index pitch = padded(width), channel = result.channel + column;
      const Index block = kTileRows * kLanes / pitch / kRowMultiple * kRowMultiple;
      for_blocks({0, rows}, block, [&](Range run) {
        multiply(run, pitch, left, panel, {sums - run.begin * pitch, pitch}, upcoming);
        (*result.converter)(sums, pitch, {result.pixel + run.begin, result.pixel + run.end},
                            {channel, channel + width});
      });
      continue;
    }
    const Index block = kRowMultiple * (width <= kLanes ? 4 : 1);
    Result part = result;
    part.data += column;
    if (part.bias) part.bias += column;
    if (part.skip) part.skip += column;
    for_blocks({0, rows}, part.activation == Activation::kNone && !part.skip ? rows : block, [&](Range run) {
      multiply(run, width, left, panel, part, upcoming);
      finish(run.begin, run.size(), width, part);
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
          for (Index i = 0; i < count; ++i)
            store(block + outer * outer_step + i * packed.step + padded(width) - kLanes, Vec{});
      reformat_block(w.data + panel * packed.width * w.column_step + inner * w.inner_step, block,
                     {w.outer_count, w.outer_step, outer_step}, {count, w.inner_step, packed.step},
                     {width, w.column_step, 1});
    }
  });
  return packed;
}

}  // namespace sb
