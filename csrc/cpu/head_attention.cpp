// YOLO11's self-attention over all positions, forward only. Each head owns a run of a channels-last map's channels:
// queries, keys, then values. Threads take blocks of queries, whose scores stay in the cache between the two products.
#include <cmath>

#include "cpu/matmul.h"
#include "cpu/pixel_blocks.h"

namespace sb {
namespace {

constexpr Index kKey = 32, kValue = 64, kHead = 2 * kKey + kValue, kQueries = 2 * kRowMultiple;

// Replaces a row of scores by exp(scale·(score - highest)), and gives their sum.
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

void SB_KERNEL(head_attention_forward, const Tensor& input, const Tensor& result) {
  const auto in = input.image();
  const Index heads = in.c / kHead, points = in.h * in.w, pitch = padded(points);
  require(in.c % kHead == 0 && input.count() > 0, "expected whole heads");
  const auto out = result.required().image({in.n, heads * kValue, in.h, in.w});
  parallel_ranges(in.n * heads * points, in.pixels() * heads * points * 4, [&](Range mine) {
    const Scratch<> scores(kQueries * pitch);
    for_groups(mine, points, [&](Index task, Range run) {
      const Index first = task / heads * points, head = task % heads;
      const float* const queries = in.pixel(first) + head * kHead;
      const PackedWeights keys({queries + kKey, points, in.pitch, kKey, 1});
      for_blocks({run.begin - task * points, run.end - task * points}, kQueries, [&](Range block) {
        matmul(block.size(), points, {queries + block.begin * in.pitch, in.pitch, 1, kKey}, keys, {scores, pitch});
        float totals[kQueries];
        for (Index i = 0; i < block.size(); ++i)
          totals[i] = exponentiate(scores + i * pitch, points, 1 / std::sqrt(float(kKey)));
        const Block to{out.pixel(first + block.begin) + head * kValue, out.pitch};
        matmul(block.size(), kValue, {scores, pitch, 1, points}, Right::row_major(queries + 2 * kKey, in.pitch, kValue),
               {to.data, to.pitch});
        for (Index i = 0; i < block.size(); ++i)
          for (Index c = 0; c < kValue; c += kLanes) store(to.row(i) + c, load(to.row(i) + c) / totals[i]);
      });
    });
  });
}

}  // namespace
}  // namespace sb
