// The one microkernel behind every matrix product and dense convolution. It runs on the calling thread.
//
// Its operands are 32-bit words. A word is one fp32 value, or two bf16 or four 8-bit values that are adjacent in the
// sum, so that all the addressing is the same for each. Depths and steps count words, and `float` is only their type.
#pragma once

#include "cpu/converter.h"
#include "cpu/prefetcher.h"

namespace sb {

// The left operand. Element (i, k) of segment s is at data[row(i) + segments[s] + k·step]; the product sums over all
// segments and k < depth. A plain matrix has one segment. A convolution has one for each run of taps.
struct Left {
  const float* data;
  Index row_step, step, depth;
  const Index* rows = nullptr;  // where each row starts, in place of i·row_step
  const Index* segments = nullptr;
  Index segment_count = 1;
};

// How two words are multiplied. In 8 bits the left operand is unsigned, the right one signed, and the sums are int32.
enum class Product {
  kFloat32,
  kBFloat16,
  kInt8,
  kInt8InPairs,  // without VNNI. Two products are first added in 16 bits, so the right operand must lie within ±64
};

constexpr Index kPanelVectors = kRegisters == 32 ? 4 : 2;

// The right operand's columns are taken in panels of this width.
inline Index panel_width(Index columns) {
  const Index vectors = std::max<Index>(1, ceil_div(columns, kLanes));
  return ceil_div(vectors, ceil_div(vectors, kPanelVectors)) * kLanes;
}

// The right operand: depth·segment_count rows, `step` apart, each readable up to a whole number of vectors.
struct Right {
  const float* data;
  Index step, width, panel_step;
  const Index* segments = nullptr;  // the row at which each segment starts, where they do not follow one another
  Product product = Product::kFloat32;

  static Right row_major(const float* data, Index step, Index columns) {
    return {data, step, panel_width(columns), panel_width(columns)};
  }
  // As `pack` leaves it: each panel contiguous.
  static Right packed(const float* data, Index depth, Index columns) {
    return {data, panel_width(columns), panel_width(columns), depth * panel_width(columns)};
  }
  Right from_row(Index row) const { return {data + row * step, step, width, panel_step, segments, product}; }
  Right from_panel(Index panel) const {
    return {data + panel * panel_step, step, width, panel_step, segments, product};
  }
};

// out = activation(product + (out if accumulate, else bias)) + skip. Null pointers leave their terms out.
struct Result {
  float* data;
  Index row_step;
  bool accumulate = false;
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  const float* skip = nullptr;
  Index skip_step = 0;
  const Index* rows = nullptr;  // where each row starts, in place of i·row_step; not with an activation or a skip
  bool skip_first = false;      // the skip is added before the activation
  // If there is one, it gets the product in place of all the above, as its pixels and channels from these on.
  const Converter* converter = nullptr;
  Index pixel = 0, channel = 0;
};

// Applies the activation and the skip to a product that is already in place.
void finish(Index first, Index rows, Index columns, Result result);

void matmul(Index rows, Index columns, const Left& left, const Right& right, const Result& result,
            Prefetcher* upcoming = nullptr);

// A number of rows that is a multiple of this leaves no partly used register tile.
constexpr Index kRowMultiple = 24;

// Weights to pack: element (outer, inner, column) is at the sum of each index times its step, and becomes row
// outer·inner_count + inner of the right operand.
struct Weights {
  const float* data;
  Index columns, column_step, inner_count, inner_step, outer_count = 1, outer_step = 0;
  bool is_packed = false;  // `pack` has written `data`, and the steps mean nothing
  Index depth() const { return outer_count * inner_count; }
  Index packed_size() const { return round_up(columns, panel_width(columns)) * depth(); }
};

// Fills `to`, of packed_size() floats, on as many threads as it is worth.
Right pack(const Weights& weights, float* to);

// Weights as a right operand: where they lie, if they are packed already or stored rows×columns in whole vectors.
class PackedWeights {
 public:
  explicit PackedWeights(const Weights& w, Product product = Product::kFloat32)
      : in_place_(w.column_step == 1 && w.columns % kLanes == 0 && (w.inner_count == 1 || w.inner_step == w.columns) &&
                  (w.outer_count == 1 || w.outer_step == w.inner_count * w.columns)),
        memory_(w.is_packed || in_place_ ? 0 : w.packed_size()),
        right_(w.is_packed ? Right::packed(w.data, w.depth(), w.columns)
               : in_place_ ? Right::row_major(w.data, w.columns, w.columns)
                           : pack(w, memory_)) {
    right_.product = product;
  }
  operator const Right&() const { return right_; }

 private:
  const bool in_place_;
  const Scratch<> memory_;
  Right right_;
};

}  // namespace sb
