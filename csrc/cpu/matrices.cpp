// Batches of matrices in any layout: their products, and attention. Threads take runs of rows.
#include <cmath>

#include "cpu/matmul.h"
#include "entry_point.h"

namespace sb {
namespace {

Left rows_of(const Strided<float>& m, Index matrix, Index first) {
  return {m.at(matrix / m.c, matrix % m.c, first, 0), m.h_step, m.w_step, m.w};
}

Weights as_right(const Strided<float>& m, Index matrix, bool transposed = false) {
  const float* const data = m.at(matrix / m.c, matrix % m.c, 0, 0);
  return transposed ? Weights{data, m.h, m.h_step, m.w, m.w_step} : Weights{data, m.w, m.w_step, m.h, m.h_step};
}

Strided<float> result_of(const Tensor& result, Shape shape) {
  const auto out = result.required().strided(shape);
  require(result.count() > 0 && (out.w == 1 || out.w_step == 1), "the result must have elements, and adjacent columns");
  return out;
}

// Calls body(matrix, rows) for each thread's share of each matrix.
template <class Body>
void for_rows(const Strided<float>& out, Index work, Body body) {
  parallel_ranges(out.n * out.c * out.h, work, [&](Range mine) {
    for_groups(mine, out.h, [&](Index matrix, Range run) {
      body(matrix, Range{run.begin - matrix * out.h, run.end - matrix * out.h});
    });
  });
}

void SB_KERNEL(matrix_products, const Tensor& left, const Tensor& right, const Tensor& result) {
  const auto a = left.required().strided();
  const auto b = right.required().strided({a.n, a.c, a.w, right.shape().w});
  const auto out = result_of(result, {a.n, a.c, a.h, b.w});
  require(a.w > 0 && a.w_step > 0, "the left matrices must have distinct columns");
  for_rows(out, result.count() * (a.w + 8) / kLanes / 2, [&](Index matrix, Range rows) {
    float* const to = out.at(matrix / out.c, matrix % out.c, rows.begin, 0);
    matmul(rows.size(), out.w, rows_of(a, matrix, rows.begin), PackedWeights(as_right(b, matrix)), {to, out.h_step});
  });
}

// Replaces a row of scores by exp(scale·(score - highest)), and gives their sum. The scale is positive.
float exponentiate(float* scores, Index count, float scale) {
  std::fill(scores + count, scores + padded(count), -INFINITY);
  Vec highest = splat(-INFINITY), total{};
  for (Index i = 0; i < count; i += kLanes) highest = at_least(highest, load(scores + i));
  float top = highest[0];
  for (int lane = 1; lane < kLanes; ++lane) top = std::max(top, highest[lane]);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec weight = exp((load(scores + i) - top) * scale);
    store(scores + i, weight), total += weight;
  }
  return sum_lanes(total);
}

// softmax(scale·query·keyᵀ)·value. A block of queries' scores stays in the cache between the two products.
void SB_KERNEL(attend, const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& result, float scale) {
  constexpr Index kQueries = 2 * kRowMultiple;
  const auto q = query.required().strided();
  const auto k = key.required().strided({q.n, q.c, key.shape().h, q.w});
  const auto v = value.required().strided({q.n, q.c, k.h, value.shape().w});
  const auto out = result_of(result, {q.n, q.c, q.h, v.w});
  require(key.count() > 0 && q.w_step > 0 && scale > 0, "expected keys, distinct columns and a positive scale");
  const Index pitch = padded(k.h);
  for_rows(out, q.n * q.c * q.h * pitch * (q.w + v.w + 32) / kLanes / 2, [&](Index matrix, Range rows) {
    const PackedWeights keys(as_right(k, matrix, true)), values(as_right(v, matrix));
    const Scratch<> scores(kQueries * pitch);
    for_blocks(rows, kQueries, [&](Range block) {
      matmul(block.size(), k.h, rows_of(q, matrix, block.begin), keys, {scores, pitch});
      float totals[kQueries];
      for (Index i = 0; i < block.size(); ++i) totals[i] = exponentiate(scores + i * pitch, k.h, scale);
      float* const to = out.at(matrix / out.c, matrix % out.c, block.begin, 0);
      matmul(block.size(), v.w, {scores, pitch, 1, k.h}, values, {to, out.h_step});
      for (Index i = 0; i < block.size(); ++i)
        for_vectors(v.w, [&, row = to + i * out.h_step](Index c, Index lanes)
                             SB_LAMBDA { store(row + c, load(row + c, lanes) / totals[i], lanes); });
    });
  });
}

}  // namespace
}  // namespace sb
