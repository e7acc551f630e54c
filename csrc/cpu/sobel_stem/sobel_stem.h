// What the Sobel stem's passes share; steelblocks/cpu/sobel_stem.py says what each pass is for.
//
// The image is cut into 2×2 cells, one for each pixel of the result. A pixel's place in its cell is its phase. The
// cells are numbered row after row, with one empty cell after each row, so that every tap of every filter, the stride-2
// one included, is a fixed distance away in the numbering of one phase. Work goes by chunks of consecutive cells, whose
// intermediate rows stay in the first-level cache.
#pragma once

#include "cpu/reformat.h"
#include "cpu/sobel_stem/planar.h"
#include "entry_point.h"

namespace sb::stem {

using namespace planar;

constexpr int kPhases = 4;  // 2·row + column

struct Grid {
  Index rows, columns, pitch, cells, chunks;

  explicit Grid(Shape image)
      : rows(ceil_div<Index>(image.h, 2)),
        columns(ceil_div<Index>(image.w, 2)),
        pitch(columns + 1),
        cells(rows * pitch),
        chunks(ceil_div(cells, kChunk)) {}

  // A chunk's cells, in whole tiles.
  Index length(Index chunk) const { return std::min(kChunk, round_up(cells - chunk * kChunk, kTile)); }

  // Calls body(cell, row, column, count) for the part of each row that lies in [begin, end).
  template <class Body>
  void for_runs(Index begin, Index end, Body body) const {
    begin = std::max<Index>(begin, 0);
    for (Index row = begin / pitch; row < rows && row * pitch < end; ++row) {
      const Index first = std::max(begin, row * pitch), count = std::min(end, row * pitch + columns) - first;
      if (count > 0) body(first, row, first - row * pitch, count);
    }
  }
};

// How far a filter's output is taken through its BatchNorm: not at all, to mean 0 and variance 1, or through SiLU too.
enum class Stage { kRaw, kNormalised, kActivated };

// Contiguous fp32. `Stem` in steelblocks/cpu/sobel_stem.py describes `norms`.
// The products are `in_bfloat16` only if the processor can multiply that.
struct StemWeights {
  SB_FIELDS(Tensor texture, mix, reduce, norms; bool in_bfloat16);
};

// The arguments of every pass. The BatchNorms' channels are numbered together: edges, texture, fusion, reduction.
struct Stem {
  const StridedValues image;
  const bool rounds;  // the operands of its products, to bf16
  const Grid grid;
  const Index taps, edges, channels, hidden, norm_count;
  const float *const texture, *const mix, *const reduce, *const norms;
  const Scratch<Index> consecutive, patch_rows;

  Stem(const Tensor& image, const StemWeights& weights);

  Shape result_shape() const { return {image.n, channels, grid.rows, grid.columns}; }
  // Where the 3×3 neighbours of a phase's pixels are in a chunk's window: channel, then row, then column.
  const Index* patch(int phase) const { return patch_rows + phase * taps; }

  float weight(Index k) const { return norms[k]; }
  float bias(Index k) const { return norms[norm_count + k]; }
  float scale(Index k, Stage stage) const;
  float shift(Index k, Stage stage) const;
  // A row-major filter with the BatchNorm that starts at channel `first` folded in.
  Matrix folded(const float* filter, Index outputs, Index depth, Index first, Stage stage) const;
};

// A window has a row for each of the four image rows around a cell, each column phase and each channel.
inline Index window_row(const Stem& stem, Index y, Index column_phase, Index channel) {
  return ((y * 2 + column_phase) * stem.image.c + channel) * kRow + kLine;
}
inline Index window_size(const Stem& stem) { return 8 * stem.image.c * kRow; }

// The image around a run of cells, and which of their pixels exist.
struct Chunk {
  const Stem& stem;
  const Scratch<> window;
  const Scratch<int32_t> masks;
  Index image = 0, begin = 0, length = 0, pixels[kPhases] = {};

  explicit Chunk(const Stem& stem) : stem(stem), window(window_size(stem)), masks(kPhases * kChunk) {}
  void read(Index image, Index number);
  // Starts fetching a quarter of what the next chunk will read.
  void fetch_next(int quarter) const;
  const int32_t* mask(int phase) const { return masks + phase * kChunk; }
};

// The edge maps and the texture filter.
class Branches {
 public:
  Branches(const Stem& stem, Stage stage);
  // Fills stem.hidden consecutive rows, which must have `room_for` them.
  void run(const Chunk& chunk, int phase, float* out) const;

 private:
  const Stage stage_;
  const Scratch<> edge_scale_, edge_shift_;
  const Matrix texture_;
};

// Sums that a part keeps in cache lines of its own, and hands over when it is done.
class PartSums : public Scratch<double> {
 public:
  PartSums(double* destination, Index count) : Scratch(count, 0.0), destination_(destination), count_(count) {}
  ~PartSums() { std::copy_n(data(), count_, destination_); }

 private:
  double* const destination_;
  const Index count_;
};

// Calls body(part, image, chunks) for each of the parts, equally many to an image, that the first axis of `sums` has.
template <class Body>
void for_parts(const Stem& stem, const Tensor& sums, Body body) {
  const Index bands = sums.sizes[0] / stem.image.n;
  require(bands > 0 && sums.sizes[0] % stem.image.n == 0, "expected the same number of parts for each image");
  parallel_parts(sums.sizes[0],
                 [&](Index part) { body(part, part / bands, share(stem.grid.chunks, bands, part % bands)); });
}

}  // namespace sb::stem
