// skip + value ⊙ σ(logits) on channels-last maps of any floating dtype, in one pass each way. Threads take runs of
// pixels.
#include <array>

#include "cpu/activation.h"
#include "cpu/pixel_blocks.h"

namespace sb {
namespace {

// Calls body(a, b, c, put) on vectors of the inputs; put(i, vector) fills output i, which may be None.
template <size_t Outputs, class Body>
void map_elements(const std::array<Tensor, 3>& inputs, const std::array<Tensor, Outputs>& outputs, Body body) {
  const Shape shape = inputs[0].shape();
  require(shape.c > 0, "expected at least one channel");
  PixelMap maps[3 + Outputs];
  for (size_t i = 0; i < 3 + Outputs; ++i) maps[i] = {i < 3 ? inputs[i].required() : outputs[i - 3], shape};
  const Index block = block_pixels(shape.c), size = block * shape.c;
  parallel_ranges(shape.pixels(), inputs[0].count(), [&](Range run) {
    const Scratch<> buffers((3 + Outputs) * size);
    for_blocks(run, block, [&](Range pixels) {
      Block b[3 + Outputs];
      for (size_t i = 0; i < 3 + Outputs; ++i)
        b[i] = i < 3 ? maps[i].read(pixels, buffers + i * size) : maps[i].target(pixels, buffers + i * size);
      for (Index row = 0; row < pixels.size(); ++row)
        for_vectors(shape.c, [&](Index c, Index lanes) SB_LAMBDA {
          const auto at = [&](int i) SB_LAMBDA { return load(b[i].row(row) + c, lanes); };
          body(at(0), at(1), at(2), [&](int output, Vec value) SB_LAMBDA {
            if (b[3 + output].data) store(b[3 + output].row(row) + c, value, lanes);
          });
        });
      for (size_t i = 3; i < 3 + Outputs; ++i) maps[i].write(pixels, b[i].data);
    });
  });
}

void SB_KERNEL(gate_forward, const Tensor& skip, const Tensor& value, const Tensor& logits, const Tensor& result) {
  map_elements<1>({skip, value, logits}, {result},
                  [](Vec s, Vec v, Vec l, auto put) SB_LAMBDA { put(0, s + v * sigmoid(l)); });
}

void SB_KERNEL(gate_backward, const Tensor& grad_output, const Tensor& value, const Tensor& logits,
               const Tensor& grad_value, const Tensor& grad_logits) {
  map_elements<2>({grad_output, value, logits}, {grad_value, grad_logits}, [](Vec g, Vec v, Vec l, auto put) SB_LAMBDA {
    Vec gate;
    put(1, g * v * derivative<Activation::kSigmoid>(l, gate));
    put(0, g * gate);
  });
}

}  // namespace
}  // namespace sb
