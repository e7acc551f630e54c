// The detection head's logits into decoded points. A block of kLanes points is transposed, so vectors run along the
// points, as the result does. Threads take runs of a level's blocks.
#include "cpu/activation.h"
#include "cpu/parallel.h"
#include "cpu/reformat.h"

namespace sb {
namespace {

constexpr Index kBins = 16;

SB_INLINE Vec expected_bin(const Vec* logits) {
  Vec highest = logits[0], total{}, weighted{};
  for (int bin = 1; bin < kBins; ++bin) highest = at_least(highest, logits[bin]);
  for (int bin = 0; bin < kBins; ++bin) {
    const Vec weight = exp(logits[bin] - highest);
    total += weight, weighted += weight * float(bin);
  }
  return weighted / total;
}

struct Level {
  SB_FIELDS(Tensor boxes, classes; float stride);
};

// `out` is N×(4+classes)×1×points, from this level's first point on.
void decode_level(const Level& level, const Strided<float>& out) {
  const auto classes = level.classes.image({out.n, out.c - 4, level.classes.shape().h, level.classes.shape().w});
  const auto boxes = level.boxes.required().image({classes.n, 4 * kBins, classes.h, classes.w});
  const Index points = classes.h * classes.w, blocks = ceil_div(points, kLanes);
  const float stride = level.stride;
  parallel_ranges(classes.n * blocks, classes.n * blocks * (boxes.c + classes.c) * 20, [&](Range mine) {
    const Scratch<Vec> logits(boxes.c + classes.c, Vec{});
    for (Index block = mine.begin; block < mine.end; ++block) {
      const Index image = block / blocks, first = block % blocks * kLanes, lanes = std::min(kLanes, points - first);
      const auto take = [&](const Image<float>& map, Vec* to) {
        reformat_block(map.pixel(image * points + first), reinterpret_cast<float*>(to), {lanes, map.pitch, 1},
                       {map.c, 1, kLanes});
      };
      const auto put = [&](Index row, Vec value) SB_LAMBDA { store(out.at(image, row, 0, 0) + first, value, lanes); };
      take(boxes, logits), take(classes, logits + boxes.c);
      Vec cell[2];
      for (Index i = 0, y = first / classes.w, x = first % classes.w; i < kLanes; ++i) {
        cell[0][i] = x + 0.5f, cell[1][i] = y + 0.5f;
        if (++x == classes.w) x = 0, ++y;
      }
      for (int axis = 0; axis < 2; ++axis) {
        const Vec before = expected_bin(logits + axis * kBins), after = expected_bin(logits + (axis + 2) * kBins);
        put(axis, (cell[axis] + (after - before) * 0.5f) * stride), put(axis + 2, (before + after) * stride);
      }
      for (Index c = 0; c < classes.c; ++c) put(4 + c, sigmoid(logits[boxes.c + c]));
    }
  });
}

// `result` is N×(4+classes)×points, level after level.
void SB_KERNEL(decode, const std::vector<Level>& levels, const Tensor& result) {
  require(!levels.empty(), "expected at least one level");
  const auto points_of = [](const Level& level) { return level.classes.shape().h * level.classes.shape().w; };
  const Shape first = levels[0].classes.shape();
  Index points = 0;
  for (const Level& level : levels) points += points_of(level);
  const Index rows = 4 + first.c;
  Strided<float> out{
      {first.n, rows, 1, points}, result.required().dense(first.n * rows * points), rows * points, points, points, 1};
  for (const Level& level : levels) decode_level(level, out), out.data += points_of(level);
}

}  // namespace
}  // namespace sb
