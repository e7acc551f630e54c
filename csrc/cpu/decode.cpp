// One level of the detection head's logits into its run of the decoded points. A block of kLanes points is transposed,
// so vectors run along the points, as the result does. Threads take runs of blocks.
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

// `result` is N×(4+classes)×1×points of this level.
void decode_level(const Tensor& box_tensor, const Tensor& class_tensor, const Tensor& result, float stride) {
  const auto classes = class_tensor.image();
  const Index points = classes.h * classes.w, blocks = ceil_div(points, kLanes);
  const auto boxes = box_tensor.required().image({classes.n, 4 * kBins, classes.h, classes.w});
  const auto out = result.required().strided({classes.n, 4 + classes.c, 1, points});
  require(points == 1 || out.w_step == 1, "expected a contiguous result");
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
SB_KERNEL(decode_level);

}  // namespace
}  // namespace sb
