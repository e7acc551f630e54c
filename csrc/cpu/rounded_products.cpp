#include "cpu/rounded_products.h"

#include "cpu/bfloat16.h"

namespace sb {

Right pack_rounded(const Weights& weights, Product product, float* to) {
  Right right = pack(weights, to);
  right.product = product;
  if (product == Product::kBFloat16)
    for (Index column = 0; column < weights.columns; column += right.width, to += right.panel_step)
      pair_rows(to, right.step, weights.depth(), std::min(right.width, weights.columns - column), to, right.step);
  return right;
}

void multiply_rounded(Index rows, Index columns, Block left, Index depth, const Right& right, const Result& result) {
  if (right.product == Product::kFloat32)
    return matmul(rows, columns, {left.data, left.pitch, 1, depth}, right, result);
  const Index pairs = ceil_div<Index>(depth, 2), pitch = spread_pitch(pairs);
  const Scratch<> words(rows * pitch);
  pair_columns(left.data, left.pitch, rows, depth, words, pitch);
  matmul(rows, columns, {words, pitch, 1, pairs}, right, result);
}

void add_outer(Index rows, Index columns, Block left, Block right, Index depth, Product product, Block total) {
  const auto add = [&](Block first, Block second, Index count) {
    Right operand = Right::row_major(second.data, second.pitch, columns);
    operand.product = product;
    matmul(rows, columns, {first.data, 1, first.pitch, count}, operand, {total.data, total.pitch, true});
  };
  if (product == Product::kFloat32) return add(left, right, depth);
  const Index pairs = ceil_div<Index>(depth, 2), left_pitch = spread_pitch(rows), right_pitch = spread_pitch(columns);
  const Scratch<> left_words(pairs * left_pitch), right_words(pairs * right_pitch);
  pair_rows(left.data, left.pitch, depth, rows, left_words, left_pitch);
  pair_rows(right.data, right.pitch, depth, columns, right_words, right_pitch);
  add({left_words, left_pitch}, {right_words, right_pitch}, pairs);
}

}  // namespace sb
