// reduce(GELU or ReLU(BatchNorm(expand(x)))) on each pixel of channels-last maps. Threads take runs of pixels, by tiles.
//
// With given statistics, forward is one pass whose hidden values never leave the cache. The batch's statistics take a
// pass before it. Backward is a pass for the norm's sums and the second weight's gradient, then a pass for the rest.
// Between two passes the hidden map stays in scratch memory if it fits, and is computed again if it does not.
// Tiles are in fp32. If the parts are in bf16, and the processor can multiply that, each product rounds its operands.
#include <cmath>

#include "cpu/bfloat16.h"
#include "cpu/partial_sums.h"
#include "cpu/pixel_blocks.h"
#include "cpu/rough_steps.h"
#include "cpu/rounded_products.h"
#include "cpu/statistics.h"

namespace sb {
namespace {

constexpr Index kMostKept = 7 << 20;  // floats

struct Network {
  SB_FIELDS(Tensor expand; BatchNorm norm; Activation activation; Tensor reduce);
};

// skip + norm(z), on the norm's own statistics.
struct Residual {
  SB_FIELDS(Tensor skip; BatchNorm norm);
};

// `norm` is 2×hidden, for its weight and its bias. The others may be None.
struct Gradients {
  SB_FIELDS(Tensor input, expand, norm, reduce);
};

// A packed right operand with its memory. Nothing is packed unless it is `wanted`.
struct Packed {
  Scratch<> memory;
  Right right{};
  Packed(const Weights& weights, Product product, bool wanted = true) : memory(wanted ? weights.packed_size() : 0) {
    if (wanted) right = pack_rounded(weights, product, memory);
  }
};

// Rows that are an odd number of cache lines apart, so that a column of them does not crowd into a few cache sets.
struct Tile : Block {
  Scratch<> memory;
  Tile(Index rows, Index columns) : Block{nullptr, spread_pitch(columns)}, memory(rows * pitch) { data = memory; }
};

void multiply(Index rows, Index columns, Block left, Index depth, const Packed& right, Block to,
              bool accumulate = false) {
  multiply_rounded(rows, columns, left, depth, right.right, {to.data, to.pitch, accumulate});
}

// Copies pixels into a tile from `column` on. A ragged vector is stored whole, so parts go in from left to right.
void copy_in(const Map& map, Range pixels, Block to, Index column = 0) {
  const Index channels = map.c, pitch = map.pitch(), count = pixels.size();
  map.with_values([&](const auto* from) SB_LAMBDA {
    from += pixels.begin * pitch;
    for (Index r = 0; r < count; ++r, from += pitch)
      for_vectors(channels, [&](Index c, Index lanes) SB_LAMBDA {
        __builtin_prefetch(from + count * pitch + c, 0, 2);
        const Vec value = decode(from + c, lanes, Encoding{});
        if (column % kLanes) store(to.row(r) + column + c, value, lanes);
        else store(to.row(r) + column + c, value);
      });
  });
}

// The activation and its derivative. GELU's are rough if they are about to be rounded.
struct Curve {
  bool is_relu, is_rough;
  Curve(Activation activation, Product product)
      : is_relu(activation == Activation::kRelu), is_rough(product == Product::kBFloat16) {
    require(is_relu || activation == Activation::kGelu, "expected GELU or ReLU");
  }
  SB_INLINE Vec operator()(Vec x) const {
    if (is_relu) return activate<Activation::kRelu>(x);
    return is_rough ? x * kRoughNormalCdf(x) : activate<Activation::kGelu>(x);
  }
  SB_INLINE Vec derivative(Vec x, Vec& value) const {
    if (is_relu) return sb::derivative<Activation::kRelu>(x, value);
    if (!is_rough) return sb::derivative<Activation::kGelu>(x, value);
    value = (*this)(x);
    return kRoughGeluDerivative(x);
  }
};

// A BatchNorm as shift + scale·(value - mean), padded to whole vectors.
struct Norm {
  Scratch<> mean, inverse_std, scale, shift;

  Norm(Index channels, const BatchNorm& norm, const float* means, const float* variances)
      : mean(padded(channels), 0.0f),
        inverse_std(channels),
        scale(padded(channels), 0.0f),
        shift(padded(channels), 0.0f) {
    const float* const weights = norm.weight.required().dense(channels);
    std::copy_n(means, channels, mean.data());
    std::copy_n(norm.bias.required().dense(channels), channels, shift.data());
    for (Index c = 0; c < channels; ++c) inverse_std[c] = 1 / std::sqrt(variances[c] + norm.eps);
    for (Index c = 0; c < channels; ++c) scale[c] = weights[c] * inverse_std[c];
  }

  // Calls body(row, c, lanes, normalised) on a block, with one vector of coefficients in registers at a time.
  template <class Body>
  SB_INLINE void apply(Block values, Index rows, Index channels, Body body) const {
    for_blocks({0, rows}, 8, [&](Range run) SB_LAMBDA {
      for_vectors(channels, [&](Index c, Index lanes) SB_LAMBDA {
        const Vec m = load(mean + c), s = load(scale + c), b = load(shift + c);
        for (Index r = run.begin; r < run.end; ++r) body(r, c, lanes, (load(values.row(r) + c, lanes) - m) * s + b);
      });
    });
  }
};

struct Mlp {
  std::vector<Map> parts;
  Product product;
  Index hidden, tile, threads;
  Shape shape;
  const float *expand, *reduce;

  Mlp(const std::vector<Tensor>& maps, const Network& network) : hidden(network.expand.shape().n) {
    require(!maps.empty(), "expected at least one part");
    shape = maps[0].shape();
    for (const Tensor& map : maps) parts.push_back(float_map(map, shape));
    product = rounded_product(maps[0]);
    shape.c *= Index(parts.size());
    require(shape.c > 0 && shape.pixels() > 0 && hidden > 0 && hidden % 16 == 0,
            "expected a map with elements, and a hidden width that is a multiple of 16");
    expand = network.expand.dense(hidden * shape.c), reduce = network.reduce.required().dense(hidden * shape.c);
    threads = std::min(threads_for(shape.pixels() * hidden * (shape.c + 16) / 8), ceil_div<Index>(shape.pixels(), 6));
    tile = (shape.c <= 128 ? 4 : 9) * kRowMultiple;
  }

  Weights into_hidden(bool forward) const {
    return forward ? Weights{expand, hidden, shape.c, shape.c, 1} : Weights{reduce, hidden, 1, shape.c, hidden};
  }
  Weights out_of_hidden(bool forward) const {
    return forward ? Weights{reduce, shape.c, hidden, hidden, 1} : Weights{expand, shape.c, 1, hidden, shape.c};
  }
  Range share_of(Index thread) const { return share(shape.pixels(), threads, thread); }
  void gather(Range pixels, Block to) const {
    for (Index p = 0; p < Index(parts.size()); ++p) copy_in(parts[p], pixels, to, p * parts[p].c);
  }
};

// The hidden values of all pixels if they are `kept`, and otherwise of each thread's current run.
struct HiddenMap {
  bool kept;
  Index hidden, run;
  Scratch<> memory;

  HiddenMap(const Mlp& mlp, bool kept, Index run)
      : kept(kept), hidden(mlp.hidden), run(run), memory((kept ? mlp.shape.pixels() : mlp.threads * run) * hidden) {}
  Block at(Index thread, Range pixels) const {
    return {memory + (kept ? pixels.begin : thread * run) * hidden, hidden};
  }
};

// Fills in the 2×hidden statistics, from the norm's own or else from the batch.
void SB_KERNEL(pixel_mlp_forward, const std::vector<Tensor>& parts, const Network& network, bool gated,
               const std::optional<Residual>& residual, const Tensor& statistics, const Tensor& result) {
  const Mlp mlp(parts, network);
  const Curve curve(network.activation, mlp.product);
  const Tensor &mean = network.norm.mean, &variance = network.norm.variance;
  const Index channels = mlp.shape.c, hidden = mlp.hidden;
  const PixelMap out(result.required(), mlp.shape),
      skip = residual ? PixelMap(residual->skip.required(), mlp.shape) : PixelMap();
  float* const used = statistics.required().dense(2 * hidden);
  const Packed expand(mlp.into_hidden(true), mlp.product), reduce(mlp.out_of_hidden(true), mlp.product);
  const Index run = mean ? mlp.tile : std::max<Index>(1, 65536 / (hidden * mlp.tile)) * mlp.tile;
  const HiddenMap values(mlp, !mean && mlp.shape.pixels() * hidden <= kMostKept, run);

  if (mean) {
    std::copy_n(mean.dense(hidden), hidden, used);
    std::copy_n(variance.required().dense(hidden), hidden, used + hidden);
  } else {
    std::vector<Moments> moments(mlp.threads, Moments(hidden));
    parallel_parts(mlp.threads, [&](Index thread) {
      const Tile x(mlp.tile, channels);
      for_blocks(mlp.share_of(thread), run, [&](Range some) {
        const Block h = values.at(thread, some);
        for_blocks(some, mlp.tile, [&](Range pixels) {
          mlp.gather(pixels, x);
          multiply(pixels.size(), hidden, x, channels, expand, {h.row(pixels.begin - some.begin), hidden});
        });
        moments[thread].add(h.data, some.size(), hidden);
      });
    });
    Moments::write(moments, used, used + hidden);
  }

  const Norm norm(hidden, network.norm, used, used + hidden);
  const auto sweep = [&](const Norm* out_norm) {
    parallel_parts(mlp.threads, [&](Index thread) {
      const Tile x(mlp.tile, channels), active(mlp.tile, hidden);
      const Scratch<> results(mlp.tile * channels);
      for_blocks(mlp.share_of(thread), mlp.tile, [&](Range pixels) {
        const Index rows = pixels.size();
        const Block a = active, in = x, h = values.kept ? values.at(thread, pixels) : a,
                    z = out.target(pixels, results);
        if (!values.kept || gated) mlp.gather(pixels, in);
        if (!values.kept) multiply(rows, hidden, in, channels, expand, h);
        norm.apply(h, rows, hidden, [=](Index r, Index c, Index, Vec value) SB_LAMBDA {
          __builtin_prefetch(h.row(r + 8) + c);
          store(a.row(r) + c, curve(value));
        });
        multiply(rows, channels, a, hidden, reduce, z);
        if (gated) {
          for_vectors(channels, [=](Index c, Index lanes) SB_LAMBDA {
            for (Index r = 0; r < rows; ++r)
              store(z.row(r) + c, load(in.row(r) + c, lanes) * (1.0f + sigmoid(load(z.row(r) + c, lanes))), lanes);
          });
        } else if (out_norm) {
          const Block added = skip.read(pixels, in.data);
          out_norm->apply(z, rows, channels, [=](Index r, Index c, Index lanes, Vec value) SB_LAMBDA {
            store(z.row(r) + c, value + load(added.row(r) + c, lanes), lanes);
          });
        }
        out.write(pixels, results);
      });
    });
  };
  if (!residual) return sweep(nullptr);
  const Norm out_norm(channels, residual->norm, residual->norm.mean.required().dense(channels),
                      residual->norm.variance.required().dense(channels));
  sweep(&out_norm);
}

void SB_KERNEL(pixel_mlp_backward, const std::vector<Tensor>& parts, const Network& network, bool gated,
               const Tensor& statistics, const Tensor& grad_output, const Gradients& grads) {
  const Mlp mlp(parts, network);
  const Curve curve(network.activation, mlp.product);
  const Index channels = mlp.shape.c, hidden = mlp.hidden;
  const Map grad = float_map(grad_output, mlp.shape);
  const PixelMap grad_x(grads.input, mlp.shape);
  const float* const used = statistics.required().dense(2 * hidden);
  float* const parameters = grads.norm.required().dense(2 * hidden);
  const Norm norm(hidden, network.norm, used, used + hidden);
  const Packed expand(mlp.into_hidden(true), mlp.product), reduce(mlp.out_of_hidden(true), mlp.product, gated);
  const Packed reduce_back(mlp.into_hidden(false), mlp.product),
      expand_back(mlp.out_of_hidden(false), mlp.product, bool(grad_x));
  const PartialSums expand_sums(grads.expand.dense(hidden * channels), hidden * channels, mlp.threads);
  const PartialSums reduce_sums(grads.reduce.dense(hidden * channels), hidden * channels, mlp.threads);
  const Scratch<double> sums(mlp.threads * 2 * hidden, 0.0);
  const bool kept = 2 * mlp.shape.pixels() * hidden <= kMostKept;
  const HiddenMap values(mlp, kept, mlp.tile), grad_normed(mlp, kept, mlp.tile);

  // Leaves the norm's input in `values`, the gradient of its output in `grad_normed`, the activations in `a`, the
  // gradient of z in `dz`, and the gate's direct term in the input's gradient.
  const auto recompute = [&](Index thread, Range pixels, Block x, Block a, Block dz) {
    const Index rows = pixels.size();
    const Block h = values.at(thread, pixels), g = grad_normed.at(thread, pixels);
    multiply(rows, hidden, x, channels, expand, h);
    if (!gated) {
      copy_in(grad, pixels, dz);
      multiply(rows, hidden, dz, channels, reduce_back, g);
      return norm.apply(h, rows, hidden, [=](Index r, Index c, Index, Vec value) SB_LAMBDA {
        store(g.row(r) + c, load(g.row(r) + c) * curve.derivative(value, value));
        store(a.row(r) + c, value);
      });
    }
    const Tile derivative_tile(rows, hidden), grad_tile(rows, channels);
    const Scratch<> direct_terms(rows * channels);
    copy_in(grad, pixels, grad_tile);
    const Block derivatives = derivative_tile, grad_block = grad_tile, direct = grad_x.target(pixels, direct_terms);
    norm.apply(h, rows, hidden, [=](Index r, Index c, Index, Vec value) SB_LAMBDA {
      store(derivatives.row(r) + c, curve.derivative(value, value));
      store(a.row(r) + c, value);
    });
    multiply(rows, channels, a, hidden, reduce, dz);
    for_vectors(channels, [=](Index c, Index lanes) SB_LAMBDA {
      for (Index r = 0; r < rows; ++r) {
        const Vec gate = sigmoid(load(dz.row(r) + c, lanes)), grad_out = load(grad_block.row(r) + c, lanes);
        store(dz.row(r) + c, grad_out * load(x.row(r) + c, lanes) * gate * (1.0f - gate));
        if (direct.data) store(direct.row(r) + c, grad_out + grad_out * gate, lanes);
      }
    });
    grad_x.write(pixels, direct_terms);
    multiply(rows, hidden, dz, channels, reduce_back, g);
    for (Index r = 0; r < rows; ++r)
      for (Index c = 0; c < hidden; c += kLanes) store(g.row(r) + c, load(g.row(r) + c) * load(derivatives.row(r) + c));
  };

  parallel_parts(mlp.threads, [&](Index thread) {
    const Tile x(mlp.tile, channels), a(mlp.tile, hidden), dz(mlp.tile, channels);
    for_blocks(mlp.share_of(thread), mlp.tile, [&](Range pixels) {
      mlp.gather(pixels, x);
      recompute(thread, pixels, x, a, dz);
      const Block h = values.at(thread, pixels), g = grad_normed.at(thread, pixels);
      for_blocks({0, pixels.size()}, kRowMultiple, [&](Range run) {
        for (Index c = 0; c < hidden; c += kLanes) {
          const Vec mean = load(norm.mean + c);
          Vec sum_product{}, sum_grad{};
          for (Index r = run.begin; r < run.end; ++r)
            sum_product += load(g.row(r) + c) * (load(h.row(r) + c) - mean), sum_grad += load(g.row(r) + c);
          add_wide(sums + 2 * thread * hidden + c, sum_product),
              add_wide(sums + (2 * thread + 1) * hidden + c, sum_grad);
        }
      });
      if (grads.reduce)
        add_outer(channels, hidden, dz, a, pixels.size(), mlp.product, {reduce_sums.of(thread), hidden});
    });
  });
  reduce_sums.add_up();

  // With g the gradient of the norm's output, its input's is
  // scale·g - scaled_mean_product·(input - mean) - scaled_mean_grad.
  const Scratch<> scaled_mean_product(hidden, 0.0f), scaled_mean_grad(hidden, 0.0f);
  add_rows(sums + 2 * hidden, mlp.threads - 1, 2 * hidden, sums);
  for (Index c = 0; c < hidden; ++c) {
    parameters[c] = sums[c] * norm.inverse_std[c], parameters[hidden + c] = sums[hidden + c];
    if (network.norm.mean) continue;
    const float each = norm.scale[c] / mlp.shape.pixels();
    scaled_mean_product[c] = each * norm.inverse_std[c] * parameters[c],
    scaled_mean_grad[c] = each * parameters[hidden + c];
  }
  if (!grad_x && !grads.expand) return;

  parallel_parts(mlp.threads, [&](Index thread) {
    const Tile x(mlp.tile, channels), hidden_grad(mlp.tile, hidden), dz(mlp.tile, channels);
    const float *const means = norm.mean, *const scales = norm.scale, *const mean_products = scaled_mean_product,
                       *const mean_grads = scaled_mean_grad;
    for_blocks(mlp.share_of(thread), mlp.tile, [&](Range pixels) {
      const Index rows = pixels.size(), width = hidden;
      const Block h = values.at(thread, pixels), g = grad_normed.at(thread, pixels), dh = hidden_grad;
      mlp.gather(pixels, x);
      if (!kept) recompute(thread, pixels, x, dh, dz);
      for (Index r = 0; r < rows; ++r)
        for (Index c = 0; c < width; c += kLanes) {
          const Vec batch_term =
              load(mean_products + c) * (load(h.row(r) + c) - load(means + c)) + load(mean_grads + c);
          store(dh.row(r) + c, load(scales + c) * load(g.row(r) + c) - batch_term);
        }
      if (grads.expand) add_outer(hidden, channels, dh, x, rows, mlp.product, {expand_sums.of(thread), channels});
      if (!grad_x) return;
      multiply(rows, channels, dh, hidden, expand_back,
               gated ? grad_x.read(pixels, dz.data) : grad_x.target(pixels, dz.data), gated);
      grad_x.write(pixels, dz.data);
    });
  });
  expand_sums.add_up();
}

}  // namespace
}  // namespace sb
