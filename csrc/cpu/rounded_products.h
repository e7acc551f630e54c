// Matrix products of tiles that a kernel keeps in fp32. With Product::kBFloat16 they round both operands, and sum in
// fp32.
#pragma once

#include "cpu/pairs.h"
#include "cpu/pixel_blocks.h"

namespace sb {

// The product for a kernel whose input is this map.
inline Product rounded_product(const Tensor& map) {
  return map.dtype == DType::kBFloat16 && kHasBFloat16 ? Product::kBFloat16 : Product::kFloat32;
}

// An odd number of cache lines, so that a column does not crowd into a few cache sets.
constexpr Index spread_pitch(Index columns) { return round_up(columns, 16) | 16; }

// left · right, where each row of `left` has `depth` floats, and `right` comes from `pack_rounded`.
void multiply_rounded(Index rows, Index columns, Block left, Index depth, const Right& right, const Result& result);

// total += leftᵀ · right, over `depth` rows of each.
void add_outer(Index rows, Index columns, Block left, Block right, Index depth, Product product, Block total);

}  // namespace sb
