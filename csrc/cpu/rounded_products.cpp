#include "cpu/rounded_products.h"

#include "cpu/bfloat16.h"

namespace sb {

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
