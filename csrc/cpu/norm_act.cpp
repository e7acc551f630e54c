// activation(Σ BatchNorm(branch)) + skip, on one to three channels-last maps of any floating dtype.
//
// Forward is a pass for the batch's statistics and a pass for the result. Backward is a pass for the per-channel sums
// and a pass for the maps' gradients; both recompute the activation's input, which is never stored. Threads take runs
// of pixels, block by block, with one vector of channels' coefficients in registers.
#include <cmath>

#include "cpu/activation.h"
#include "cpu/partial_sums.h"
#include "cpu/pixel_blocks.h"
#include "cpu/statistics.h"

namespace sb {
namespace {

constexpr int kMaxBranches = 3;

struct Branch {
  SB_FIELDS(Tensor input; BatchNorm norm);
};
using Branches = std::vector<Branch>;

Shape shape_of(const Branches& branches) {
  require(!branches.empty() && branches.size() <= kMaxBranches, "expected one to three branches");
  return branches[0].input.shape();
}

// The branches' maps and their per-channel coefficients.
struct Sum {
  Shape shape;
  Index count, fold = 1, width, rows, block, parts;
  PixelMap inputs[kMaxBranches];
  Scratch<> memory;
  // Each `width` long. The activation's input is shift + Σ scale·(input - mean).
  float* mean(Index b) const { return memory + b * padded(width); }
  float* scale(Index b) const { return mean(kMaxBranches + b); }
  float* inverse_std(Index b) const { return mean(2 * kMaxBranches + b); }
  float* shift() const { return mean(3 * kMaxBranches); }

  // `others` are the kernel's other maps, which are folded scaled_mean_product with the inputs.
  Sum(const Branches& branches, const Tensor& statistics, std::initializer_list<PixelMap*> others)
      : shape(shape_of(branches)),
        count(Index(branches.size())),
        memory((3 * kMaxBranches + 1) * padded(shape.c * pixels_to_fold(shape.c)), 0.0f) {
    require(shape.c > 0, "expected at least one channel");
    bool foldable = true;
    for (Index b = 0; b < count; ++b)
      inputs[b] = {branches[b].input.required(), shape}, foldable &= inputs[b].is_dense();
    for (const PixelMap* map : others) foldable &= map->is_dense();
    if (foldable) fold = std::gcd(pixels_to_fold(shape.c), shape.pixels());
    for (PixelMap& map : inputs) map.fold(fold);
    for (PixelMap* map : others) map->fold(fold);
    width = shape.c * fold, rows = shape.pixels() / fold, block = block_pixels(width);
    parts = threads_for(rows * ceil_div(width, kLanes) * 20);

    const float* const moments = statistics.required().dense(count * 2 * shape.c);
    const Scratch<> weight(shape.c), bias(shape.c);
    for (Index b = 0; b < count; ++b) {
      read_channels(branches[b].norm.weight, shape.c, weight);
      read_channels(branches[b].norm.bias, shape.c, bias);
      for (Index i = 0; i < width; i += shape.c)
        for (Index c = 0; c < shape.c; ++c) {
          mean(b)[i + c] = moments[2 * b * shape.c + c];
          inverse_std(b)[i + c] = 1 / std::sqrt(moments[(2 * b + 1) * shape.c + c] + branches[b].norm.eps);
          scale(b)[i + c] = weight[c] * inverse_std(b)[i + c];
          shift()[i + c] += bias[c];
        }
    }
  }
};

// One vector of channels of one block.
template <int Count>
struct Column {
  const float* inputs[Count];
  Index pitches[Count], lanes, ahead;
  Vec means[Count], scales[Count], shift, centred[Count];

  SB_INLINE Column(const Sum& sum, const Block* blocks, Index c, Index lanes) : lanes(lanes), ahead(sum.block) {
    shift = load(sum.shift() + c);
    SB_UNROLLED_FOR (int b = 0; b < Count; ++b) {
      inputs[b] = blocks[b].data + c, pitches[b] = blocks[b].pitch;
      means[b] = load(sum.mean(b) + c), scales[b] = load(sum.scale(b) + c);
    }
  }

  // The activation's input. Leaves each branch's distance from its mean in `centred`.
  SB_INLINE Vec total(Index row) {
    Vec result = shift;
    SB_UNROLLED_FOR (int b = 0; b < Count; ++b) {
      __builtin_prefetch(inputs[b] + (row + ahead) * pitches[b]);
      centred[b] = load(inputs[b] + row * pitches[b], lanes) - means[b];
      result += scales[b] * centred[b];
    }
    return result;
  }
};

// Calls body(activation, count, column, part, c, rows, extra, outputs) on each column; `extra` is read for it.
template <class Body>
void sweep(const Sum& sum, Activation activation, const PixelMap& extra, const PixelMap* outputs, Index output_count,
           Body body) {
  parallel_parts(sum.parts, [&](Index part) {
    const Index size = sum.block * sum.width;
    const Scratch<> buffers((2 * kMaxBranches + 1) * size);
    for_blocks(share(sum.rows, sum.parts, part), sum.block, [&](Range rows) {
      Block in[kMaxBranches] = {}, out[kMaxBranches] = {};
      const Block other = extra.read(rows, buffers + 2 * kMaxBranches * size);
      for (Index b = 0; b < sum.count; ++b) in[b] = sum.inputs[b].read(rows, buffers + b * size);
      for (Index b = 0; b < output_count; ++b) out[b] = outputs[b].target(rows, buffers + (kMaxBranches + b) * size);
      with_activation(activation, [&](auto a) SB_LAMBDA {
        with_constant<kMaxBranches>(sum.count, [&](auto count) SB_LAMBDA {
          for_vectors(sum.width, [&](Index c, Index lanes) SB_LAMBDA {
            Column<count()> column(sum, in, c, lanes);
            body(a, count, column, part, c, rows.size(), other, out);
          });
        });
      });
      for (Index b = 0; b < output_count; ++b) outputs[b].write(rows, out[b].data);
    });
  });
}

// Writes the mean and then the biased variance that a branch is normalised by: the given ones, or else the batch's.
void find_statistics(const Branch& branch, Shape shape, float* out) {
  if (branch.norm.mean) {
    read_channels(branch.norm.mean, shape.c, out);
    read_channels(branch.norm.variance, shape.c, out + shape.c);
    return;
  }
  const PixelMap map(branch.input.required(), shape);
  const Index parts = threads_for(branch.input.count() / 4), run = map.is_fp32() ? shape.pixels() : 256;
  std::vector<Moments> moments(parts, Moments(shape.c));
  parallel_parts(parts, [&](Index part) {
    const Scratch<> buffer(map.is_fp32() ? 0 : run * shape.c);
    for_blocks(share(shape.pixels(), parts, part), run, [&](Range pixels) {
      const Block block = map.read(pixels, buffer);
      moments[part].add(block.data, pixels.size(), block.pitch);
    });
  });
  Moments::write(moments, out, out + shape.c);
}

// `statistics`, branches×2×C, receives what each branch was normalised by.
void SB_KERNEL(norm_act_forward, const Branches& branches, const Tensor& statistics, Activation activation,
               const Tensor& skip, const Tensor& result) {
  const Shape shape = shape_of(branches);
  require(branches[0].input.count() > 0, "the input is empty");
  float* const moments = statistics.required().dense(Index(branches.size()) * 2 * shape.c);
  for (Index b = 0; b < Index(branches.size()); ++b) find_statistics(branches[b], shape, moments + 2 * b * shape.c);
  PixelMap skip_map(skip, shape), out(result.required(), shape);
  const Sum sum(branches, statistics, {&skip_map, &out});
  sweep(sum, activation, skip_map, &out, 1,
        [](auto a, auto, auto& column, Index, Index c, Index rows, const Block added, const Block* to) SB_LAMBDA {
          const Block target = to[0];
          for (Index row = 0; row < rows; ++row) {
            Vec value = activate<a()>(column.total(row));
            if (added.data) value += load(added.row(row) + c, column.lanes);
            store(target.row(row) + c, value, column.lanes);
          }
        });
}

// `parameter_grads` is branches×2×C, the weight's and then the bias'. Any of the gradients may be None.
void SB_KERNEL(norm_act_backward, const Branches& branches, const Tensor& statistics, Activation activation,
               const Tensor& grad_output, const Tensor& parameter_grads, const std::vector<Tensor>& grad_inputs) {
  const Shape shape = shape_of(branches);
  PixelMap grad(grad_output.required(), shape), grads[kMaxBranches];
  require(grad_inputs.size() == branches.size(), "expected a gradient, or None, for each branch");
  for (size_t b = 0; b < branches.size(); ++b) grads[b] = {grad_inputs[b], shape};
  const Sum sum(branches, statistics, {&grad, &grads[0], &grads[1], &grads[2]});
  const Index pitch = padded(sum.width);
  // With g the gradient of the activation's input, a map's is
  // scale·g - scaled_mean_product·(input - mean) - scaled_mean_grad.
  const Scratch<> scaled_mean_product(sum.count * pitch, 0.0f), scaled_mean_grad(sum.count * pitch, 0.0f);

  float* const parameters = parameter_grads.dense(sum.count * 2 * shape.c);
  const auto uses_batch = [](const Branch& branch) { return !branch.norm.mean; };
  if (parameters || std::any_of(branches.begin(), branches.end(), uses_batch)) {
    const Index part_size = (sum.count + 1) * pitch;  // Σ g·(input - mean) for each branch, then Σ g
    const Scratch<double> sums(sum.parts * part_size, 0.0);
    sweep(sum, activation, grad, nullptr, 0,
          [&](auto a, auto count, auto& column, Index part, Index c, Index rows, const Block grad_block, const Block*)
              SB_LAMBDA {
                Vec totals[count() + 1] = {};
                for (Index row = 0; row < rows; ++row) {
                  __builtin_prefetch(grad_block.row(row + column.ahead) + c);
                  const Vec g = load(grad_block.row(row) + c, column.lanes) * derivative<a()>(column.total(row));
                  SB_UNROLLED_FOR (int b = 0; b < count.value; ++b) totals[b] += g * column.centred[b];
                  totals[count()] += g;
                }
                SB_UNROLLED_FOR (int b = 0; b <= count.value; ++b)
                  add_wide(sums + part * part_size + b * pitch + c, totals[b]);
              });
    add_rows(sums + part_size, sum.parts - 1, part_size, sums);
    for (Index b = 0; b <= sum.count; ++b)
      for (Index i = shape.c; i < sum.width; ++i) sums[b * pitch + i % shape.c] += sums[b * pitch + i];
    for (Index b = 0; b < sum.count; ++b) {
      const double share = uses_batch(branches[b]) ? 1.0 / shape.pixels() : 0.0;
      for (Index i = 0; i < sum.width; i += shape.c)
        for (Index c = 0; c < shape.c; ++c) {
          const double grad_weight = sums[b * pitch + c] * sum.inverse_std(b)[c],
                       grad_bias = sums[sum.count * pitch + c];
          if (parameters)
            parameters[2 * b * shape.c + c] = grad_weight, parameters[(2 * b + 1) * shape.c + c] = grad_bias;
          if (!share) continue;
          scaled_mean_product[b * pitch + i + c] = sum.scale(b)[c] * sum.inverse_std(b)[c] * grad_weight * share;
          scaled_mean_grad[b * pitch + i + c] = sum.scale(b)[c] * grad_bias * share;
        }
    }
  }
  if (!grads[0] && !grads[1] && !grads[2]) return;
  sweep(sum, activation, grad, grads, sum.count,
        [&](auto a, auto count, auto& column, Index, Index c, Index rows, const Block grad_block, const Block* to)
            SB_LAMBDA {
              Vec mean_products[count()], mean_grads[count()];
              Block targets[count()];
              SB_UNROLLED_FOR (int b = 0; b < count.value; ++b)
                mean_products[b] = load(scaled_mean_product + b * pitch + c),
                mean_grads[b] = load(scaled_mean_grad + b * pitch + c), targets[b] = to[b];
              for (Index row = 0; row < rows; ++row) {
                __builtin_prefetch(grad_block.row(row + column.ahead) + c);
                const Vec g = load(grad_block.row(row) + c, column.lanes) * derivative<a()>(column.total(row));
                SB_UNROLLED_FOR (int b = 0; b < count.value; ++b)
                  if (targets[b].data)
                    store(targets[b].row(row) + c,
                          column.scales[b] * g - (mean_products[b] * column.centred[b] + mean_grads[b]), column.lanes);
              }
            });
}

}  // namespace
}  // namespace sb
