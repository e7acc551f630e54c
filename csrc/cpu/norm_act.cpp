// activation(Σ BatchNorm(branch)) + skip, on one to three channels-last maps of any floating dtype.
//
// Forward is a pass for the batch's statistics and a pass for the result. Backward is a pass for the per-channel sums
// and a pass for the maps' gradients. The activation's input is never stored: the first recomputes it, and leaves its
// gradient for the second in one of the maps' gradients. Threads take runs of pixels, block by block, with one vector
// of channels' coefficients in registers. Maps that are all in bf16, or in fp32, are read and written where they lie.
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
  bool is_bfloat16 = true;  // every map
  Scratch<> memory;
  // Each `width` long. The activation's input is shift + Σ scale·(input - mean).
  float* mean(Index b) const { return memory + b * padded(width); }
  float* scale(Index b) const { return mean(kMaxBranches + b); }
  float* inverse_std(Index b) const { return mean(2 * kMaxBranches + b); }
  float* shift() const { return mean(3 * kMaxBranches); }

  // `others` are the kernel's other maps, which are folded together with the inputs.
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
    const auto take = [&](PixelMap& map) { map.fold(fold), is_bfloat16 &= !map || map.is_bfloat16(); };
    for (PixelMap& map : inputs) take(map);
    for (PixelMap* map : others) take(*map);
    width = shape.c * fold, rows = shape.pixels() / fold, block = block_pixels(width);
    if (is_bfloat16) block = round_up(2 * block, 4);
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
template <Activation A, int Count, class T>
struct Column {
  const T* inputs[Count];
  Index pitches[Count], lanes, ahead;
  Vec means[Count], scales[Count], shift;

  SB_INLINE Column(const Sum& sum, const BlockOf<T>* blocks, Index c, Index lanes) : lanes(lanes), ahead(sum.block) {
    shift = load(sum.shift() + c);
    SB_UNROLLED_FOR (int b = 0; b < Count; ++b) {
      inputs[b] = blocks[b].data + c, pitches[b] = blocks[b].pitch;
      means[b] = load(sum.mean(b) + c), scales[b] = load(sum.scale(b) + c);
    }
  }

  // Calls body(row, the activation or its derivative, each branch's distance from its mean).
  template <bool Derivative, class Body>
  SB_INLINE void for_rows(Index rows, Body body) const {
    constexpr int kTogether = kRegisters == 32 && kIsRough<A, T> && Count == 1 ? 4 : 1;
    Index row = 0;
    for (; row + kTogether <= rows; row += kTogether) take<Derivative, kTogether>(row, body);
    if constexpr (kTogether > 1)
      for (; row < rows; ++row) take<Derivative, 1>(row, body);
  }

  template <bool Derivative, int N, class Body>
  SB_INLINE void take(Index first, Body& body) const {
    Vec totals[N], centred[N][Count];
    Index rows[N];
    SB_UNROLLED_FOR (int i = 0; i < N; ++i) {
      keep_in_register(rows[i] = first + i);
      totals[i] = shift;
      SB_UNROLLED_FOR (int b = 0; b < Count; ++b) {
        __builtin_prefetch(inputs[b] + (rows[i] + ahead) * pitches[b]);
        centred[i][b] = load(inputs[b] + rows[i] * pitches[b], lanes) - means[b];
        totals[i] += scales[b] * centred[i][b];
      }
    }
    Derivative ? differentiate_each<A, T>(totals) : activate_each<A, T>(totals);
    SB_UNROLLED_FOR (int i = 0; i < N; ++i) body(rows[i], totals[i], centred[i]);
  }
};

template <class T, class Body>
SB_INLINE void for_columns(const Sum& sum, Activation activation, const BlockOf<T>* in, Body body) {
  with_activation(activation, [&](auto a) SB_LAMBDA {
    with_constant<kMaxBranches>(sum.count, [&](auto count) SB_LAMBDA {
      for_vectors(sum.width, [&](Index c, Index lanes) SB_LAMBDA {
        Column<decltype(a)::value, decltype(count)::value, T> column(sum, in, c, lanes);
        body(count, column, c);
      });
    });
  });
}

// Calls body(count, column, part, c, rows, extra, outputs) on each column; `extra` is read for it.
template <class Body>
void sweep(const Sum& sum, Activation activation, const PixelMap& extra, const PixelMap* outputs, Index output_count,
           Body body) {
  parallel_parts(sum.parts, [&](Index part) {
    const Index size = sum.is_bfloat16 ? 0 : sum.block * sum.width;
    const Scratch<> buffers((2 * kMaxBranches + 1) * size);
    for_blocks(share(sum.rows, sum.parts, part), sum.block, [&](Range rows) {
      const auto run = [&](const auto* in, auto other, const auto* out) SB_LAMBDA {
        for_columns(sum, activation, in, [&](auto count, auto& column, Index c) SB_LAMBDA {
          body(count, column, part, c, rows.size(), other, out);
        });
      };
      if (sum.is_bfloat16) {
        BlockOf<BFloat16> in[kMaxBranches] = {}, out[kMaxBranches] = {};
        for (Index b = 0; b < sum.count; ++b) in[b] = sum.inputs[b].in_place<BFloat16>(rows);
        for (Index b = 0; b < output_count; ++b) out[b] = outputs[b].in_place<BFloat16>(rows);
        return run(in, extra.in_place<BFloat16>(rows), out);
      }
      Block in[kMaxBranches] = {}, out[kMaxBranches] = {};
      for (Index b = 0; b < sum.count; ++b) in[b] = sum.inputs[b].read(rows, buffers + b * size);
      for (Index b = 0; b < output_count; ++b) out[b] = outputs[b].target(rows, buffers + (kMaxBranches + b) * size);
      run(in, extra.read(rows, buffers + 2 * kMaxBranches * size), out);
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
    const Range mine = share(shape.pixels(), parts, part);
    if (map.is_bfloat16()) {
      const auto block = map.in_place<BFloat16>(mine);
      return moments[part].add(block.data, mine.size(), block.pitch);
    }
    const Scratch<> buffer(map.is_fp32() ? 0 : run * shape.c);
    for_blocks(mine, run, [&](Range pixels) {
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
        [](auto, auto& column, Index, Index c, Index rows, const auto added, const auto* to) SB_LAMBDA {
          const auto target = to[0];
          column.template for_rows<false>(rows, [&](Index row, Vec value, const Vec*) SB_LAMBDA {
            if (added.data) value += load(added.row(row) + c, column.lanes);
            store_exactly(target.row(row) + c, value, column.lanes);
          });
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
  PixelMap kept;  // g, unless the second pass must find it again
  if (parameters || std::any_of(branches.begin(), branches.end(), uses_batch)) {
    const Index part_size = (sum.count + 1) * pitch;  // Σ g·(input - mean) for each branch, then Σ g
    const Scratch<double> sums(sum.parts * part_size, 0.0);
    for (const PixelMap& map : grads)
      if (map && activation != Activation::kNone && (map.is_fp32() || sum.is_bfloat16)) kept = map;
    sweep(sum, activation, grad, &kept, 1,
          [&](auto count, auto& column, Index part, Index c, Index rows, const auto grad_block, const auto* to)
              SB_LAMBDA {
                Vec totals[count() + 1] = {};
                const auto target = to[0];
                column.template for_rows<true>(rows, [&](Index row, Vec slope, const Vec* centred) SB_LAMBDA {
                  __builtin_prefetch(grad_block.row(row + column.ahead) + c);
                  const Vec g = load(grad_block.row(row) + c, column.lanes) * slope;
                  SB_UNROLLED_FOR (int b = 0; b < count.value; ++b) totals[b] += g * centred[b];
                  totals[count()] += g;
                  if (target.data) store(target.row(row) + c, g, column.lanes);
                });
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
  sweep(sum, kept ? Activation::kNone : activation, kept ? kept : grad, grads, sum.count,
        [&](auto count, auto& column, Index, Index c, Index rows, const auto grad_block, const auto* to) SB_LAMBDA {
          Vec mean_products[count()], mean_grads[count()];
          std::decay_t<decltype(*to)> targets[count()];
          SB_UNROLLED_FOR (int b = 0; b < count.value; ++b)
            mean_products[b] = load(scaled_mean_product + b * pitch + c),
            mean_grads[b] = load(scaled_mean_grad + b * pitch + c), targets[b] = to[b];
          column.template for_rows<true>(rows, [&](Index row, Vec slope, const Vec* centred) SB_LAMBDA {
            __builtin_prefetch(grad_block.row(row + column.ahead) + c);
            const Vec g = load(grad_block.row(row) + c, column.lanes) * slope;
            SB_UNROLLED_FOR (int b = 0; b < count.value; ++b)
              if (targets[b].data)
                store(targets[b].row(row) + c, column.scales[b] * g - (mean_products[b] * centred[b] + mean_grads[b]),
                      column.lanes);
          });
        });
}

}  // namespace
}  // namespace sb
