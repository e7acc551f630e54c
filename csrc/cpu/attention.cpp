// Self-attention with heads 4 wide. Vectors run along the queries and each key is broadcast, so that the softmax needs
// no sum across lanes and no row of the attention matrix is stored. Logits are in base 2.
#if defined(__GNUC__) && \
    !defined(__clang__)  // or GCC emits the keys' long chains one after another, and the processor stalls
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include <cmath>

#include "cpu/activation.h"
#include "cpu/parallel.h"

namespace sb {
namespace {

constexpr int kWidth = 4;
constexpr float kScale = 0.5f * kLog2E;

struct Heads {
  Image<float> qkv;
  Shape output;
  Index per_image, count, length, vectors;
  float* saved;  // for each head, `length` of each output channel and then of the logarithm of the denominator

  Heads(const Tensor& input, const Tensor& kept)
      : qkv(input.image()),
        output{qkv.n, qkv.c / 3, qkv.h, qkv.w},
        per_image(output.c / kWidth),
        count(qkv.n * per_image),
        length(qkv.h * qkv.w),
        vectors(ceil_div(length, kLanes)),
        saved(kept.required().dense(count * (kWidth + 1) * length)) {
    require(qkv.c % (3 * kWidth) == 0, "expected three times a whole number of heads");
  }

  // A head's channels at a position, in a map's first, second or third group of `output.c` channels.
  float* at(const Image<float>& map, Index head, Index position, Index group = 0) const {
    return map.pixel(head / per_image * length + position) + group * output.c + head % per_image * kWidth;
  }
  float* saved_row(Index head, Index row) const { return saved + (head * (kWidth + 1) + row) * length; }
};

// Between `lanes` pixels' four channels and a vector for each channel.
SB_INLINE void read_planar(const float* from, Index pitch, Index lanes, Vec* to) {
  float planes[kWidth][kLanes] = {};
  for (Index i = 0; i < lanes; ++i)
    SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) planes[d][i] = from[i * pitch + d];
  SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) to[d] = load(planes[d]);
}

SB_INLINE void write_planar(const Vec* from, float* to, Index pitch, Index lanes) {
  float planes[kWidth][kLanes];
  SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) store(planes[d], from[d]);
  for (Index i = 0; i < lanes; ++i)
    SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) to[i * pitch + d] = planes[d][i];
}

SB_INLINE Vec add_products(Vec total, const Vec* a, const float* b) {
  SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) total += a[d] * b[d];
  return total;
}

// Σ 2^(logit - ceiling)·value for each channel, and the sum of the weights. Each entry is a key and then its value.
__attribute__((noinline)) Vec weigh(const Vec* queries, Vec ceiling, const float* entries, Index length, Vec* mixed) {
  constexpr int kTogether = kRegisters / 8;  // independent chains in flight
  const Vec q[kWidth] = {queries[0], queries[1], queries[2], queries[3]};
  Vec sums[kWidth] = {}, total{};
  const auto add = [&](auto count) SB_LAMBDA {
    Vec weights[count()];
    SB_UNROLLED_FOR (int i = 0; i < count.value; ++i)
      weights[i] = exp2(add_products(-ceiling, q, entries + 2 * kWidth * i));
    SB_UNROLLED_FOR (const Vec weight : weights) {
      total += weight;
      SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) sums[d] += weight * entries[kWidth + d];
      entries += 2 * kWidth;
    }
  };
  for (; length >= kTogether; length -= kTogether) add(std::integral_constant<int, kTogether>());
  for (; length; --length) add(std::integral_constant<int, 1>());
  SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) mixed[d] = sums[d];
  return total;
}

void attention_forward(const Tensor& input, const Tensor& result, const Tensor& saved) {
  const Heads heads(input, saved);
  const Image<float> out = result.required().image(heads.output);
  const Index length = heads.length, pitch = heads.qkv.pitch;
  parallel_ranges(heads.count * heads.vectors, heads.count * heads.vectors * length * 16, [&](Range tasks) {
    const Scratch<> entries(2 * kWidth * length);
    float lowest[kWidth] = {}, highest[kWidth] = {};
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index head = task / heads.vectors, first = task % heads.vectors * kLanes,
                  lanes = std::min(kLanes, length - first);
      if (task == tasks.begin || first == 0) {
        const float* key = heads.at(heads.qkv, head, 0, 1);
        std::copy_n(key, kWidth, lowest), std::copy_n(key, kWidth, highest);
        for (Index j = 0; j < length; ++j, key += pitch) {
          std::memcpy(entries + 2 * kWidth * j, key, sizeof lowest);
          std::memcpy(entries + 2 * kWidth * j + kWidth, key + heads.output.c, sizeof lowest);
          SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d)
            lowest[d] = std::min(lowest[d], key[d]), highest[d] = std::max(highest[d], key[d]);
        }
      }
      // The keys' bounding box gives a ceiling for the logits at no cost. If it is far too high, take the true maximum.
      Vec q[kWidth], mixed[kWidth], ceiling{};
      read_planar(heads.at(heads.qkv, head, first), pitch, lanes, q);
      for (int d = 0; d < kWidth; ++d) q[d] *= kScale, ceiling += at_least(q[d] * lowest[d], q[d] * highest[d]);
      Vec total = weigh(q, ceiling, entries, length, mixed);
      if (sum_lanes(total > 0x1p-30f && total < 0x1p30f ? Vec{} : splat(1)) > 0) {
        ceiling = splat(-INFINITY);
        for (Index j = 0; j < length; ++j)
          ceiling = at_least(ceiling, add_products(Vec{}, q, entries + 2 * kWidth * j));
        total = weigh(q, ceiling, entries, length, mixed);
      }
      for (int d = 0; d < kWidth; ++d) store(heads.saved_row(head, d) + first, mixed[d] /= total, lanes);
      write_planar(mixed, heads.at(out, head, first), out.pitch, lanes);
      for (Index i = 0; i < lanes; ++i) heads.saved_row(head, kWidth)[first + i] = ceiling[i] + std::log2(total[i]);
    }
  });
}
SB_KERNEL(attention_forward);

// One vector of queries. Lanes past the end have no gradient, so they add nothing to the keys' and the values'.
struct Queries {
  Vec scaled[kWidth], grad_output[kWidth], minus_log_total, minus_expected, grad[kWidth];
};

// A thread takes whole heads. For each key it sweeps the queries, whose gradients it keeps in the cache.
void attention_backward(const Tensor& input, const Tensor& saved, const Tensor& grad_result, const Tensor& grad_input) {
  const Heads heads(input, saved);
  const Image<float> grad = grad_result.required().image(heads.output), out = grad_input.required().image(heads.qkv);
  const Index length = heads.length, vectors = heads.vectors;
  parallel_ranges(heads.count, heads.count * vectors * length * 32, [&](Range mine) {
    const Scratch<Queries> queries(vectors);
    for (Index head = mine.begin; head < mine.end; ++head) {
      for_vectors(length, [&](Index first, Index lanes) {
        Queries& q = queries[first / kLanes] = Queries();
        read_planar(heads.at(heads.qkv, head, first), heads.qkv.pitch, lanes, q.scaled);
        read_planar(heads.at(grad, head, first), grad.pitch, lanes, q.grad_output);
        q.minus_log_total = -load(heads.saved_row(head, kWidth) + first, lanes);
        for (int d = 0; d < kWidth; ++d)
          q.scaled[d] *= kScale, q.minus_expected -= q.grad_output[d] * load(heads.saved_row(head, d) + first, lanes);
      });
      const float* from = heads.at(heads.qkv, head, 0, 1);
      float* to = heads.at(out, head, 0, 1);
      for (Index j = 0; j < length; ++j, from += heads.qkv.pitch, to += out.pitch) {
        float key[kWidth], value[kWidth];
        std::copy_n(from, kWidth, key), std::copy_n(from + heads.output.c, kWidth, value);
        Vec grad_key[kWidth] = {}, grad_value[kWidth] = {};
        for (Queries *q = queries, *const end = q + vectors; q != end; ++q) {
          const Vec weight = exp2(add_products(q->minus_log_total, q->scaled, key));
          const Vec grad_logit = weight * add_products(q->minus_expected, q->grad_output, value);
          SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) {
            grad_value[d] += weight * q->grad_output[d];
            grad_key[d] += grad_logit * q->scaled[d];
            q->grad[d] += grad_logit * key[d];
          }
        }
        SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d)
          to[d] = sum_lanes(grad_key[d]) * (1 / kLog2E), to[heads.output.c + d] = sum_lanes(grad_value[d]);
      }
      for_vectors(length, [&](Index first, Index lanes) {
        Queries& q = queries[first / kLanes];
        for (Vec& channel : q.grad) channel *= 0.5f;
        write_planar(q.grad, heads.at(out, head, first), out.pitch, lanes);
      });
    }
  });
}
SB_KERNEL(attention_backward);

}  // namespace
}  // namespace sb
