// Self-attention with heads 4 wide. Vectors run along the queries and each key is broadcast, so that the softmax needs
// no sum across lanes and no row of the attention matrix is stored.
//
// Where a head's logits are all small, they are taken in base 2 and exponentiated as they are. Any other head is
// "sharp": rounding alone may move its logits by thousands, so each pass computes them alike and subtracts their true
// maximum.
#if defined(__GNUC__) && \
    !defined(__clang__)  // or GCC emits the keys' long chains one after another, and the processor stalls
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include <cmath>

#include "cpu/activation.h"
#include "cpu/bfloat16.h"

namespace sb {
namespace {

constexpr int kWidth = 4;
template <bool Sharp>
constexpr float kScale = Sharp ? 0.5f : 0.5f * kLog2E;

// One head's channels at one pixel.
template <class T>
SB_INLINE void read_head(const T* from, float* to) {
  SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) to[d] = to_float(from[d]);
}

template <class T>
struct Heads {
  Image<T> qkv;
  Shape output;
  Index per_image, count, length, vectors;
  float* saved;  // for each head, `length` of each output channel and then of the logarithm of the denominator

  Heads(const Tensor& input, const Tensor& kept)
      : qkv(input.image<T>()),
        output{qkv.n, qkv.c / 3, qkv.h, qkv.w},
        per_image(output.c / kWidth),
        count(qkv.n * per_image),
        length(qkv.h * qkv.w),
        vectors(ceil_div(length, kLanes)),
        saved(kept.required().dense(count * (kWidth + 1) * length)) {
    require(qkv.c % (3 * kWidth) == 0, "expected three times a whole number of heads");
  }

  // A head's channels at a position, in a map's first, second or third group of `output.c` channels.
  T* at(const Image<T>& map, Index head, Index position, Index group = 0) const {
    return map.pixel(head / per_image * length + position) + group * output.c + head % per_image * kWidth;
  }
  float* saved_row(Index head, Index row) const { return saved + (head * (kWidth + 1) + row) * length; }

  // False if no logit can pass ±32 in base 2, by the Cauchy-Schwarz inequality, and no value can overflow the sums.
  bool is_sharp(Index head) const {
    float squares[3] = {};  // the largest squared length of a query, a key and a value
    const T* pixel = at(qkv, head, 0);
    for (Index j = 0; j < length; ++j, pixel += qkv.pitch)
      SB_UNROLLED_FOR (int group = 0; group < 3; ++group) {
        float x[kWidth];
        read_head(pixel + group * output.c, x);
        squares[group] = std::max(squares[group], x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]);
      }
    return !(kScale<false> * std::sqrt(squares[0] * squares[1]) <= 32 && squares[2] < INFINITY);
  }
};

// Between `lanes` pixels' four channels and a vector for each channel.
template <class T>
SB_INLINE void read_planar(const T* from, Index pitch, Index lanes, Vec* to) {
  T planes[kWidth][kLanes] = {};
  for (Index i = 0; i < lanes; ++i)
    SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) planes[d][i] = from[i * pitch + d];
  SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) to[d] = load(planes[d]);
}

template <class T>
SB_INLINE void write_planar(const Vec* from, T* to, Index pitch, Index lanes) {
  T planes[kWidth][kLanes];
  SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) store(planes[d], from[d]);
  for (Index i = 0; i < lanes; ++i)
    SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) to[i * pitch + d] = planes[d][i];
}

template <class T>
SB_INLINE Vec add_products(Vec total, const Vec* a, const T* b) {
  SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) total += a[d] * to_float(b[d]);
  return total;
}

template <class T>
Vec largest_logit(const Vec* queries, const T* key, Index pitch, Index length) {
  const Vec q[kWidth] = {queries[0], queries[1], queries[2], queries[3]};
  Vec largest = splat(-INFINITY);
  for (; length; --length, key += pitch) largest = at_least(largest, add_products(Vec{}, q, key));
  return largest;
}

// A key's softmax numerator, times 2^shift. Only a sharp head reads `largest`.
template <bool Sharp>
SB_INLINE Vec weight_of(const Vec* queries, const float* key, Vec largest, Vec shift) {
  if constexpr (!Sharp) return exp2(add_products(shift, queries, key));
  const Vec exponent = (add_products(Vec{}, queries, key) - largest) * kLog2E + shift;
  return exponent < -100.0f ? Vec{} : exp2(exponent);  // where exp2 stops falling, a huge value would still count
}

// The attention's output for each channel, and the softmax's denominator. Each entry is a key and then its value.
template <bool Sharp>
__attribute__((noinline)) Vec attend(const Vec* queries, const float* entries, Index length, Vec* mixed) {
  constexpr int kTogether = kRegisters / 8;  // independent chains in flight
  Vec q[kWidth], sums[kWidth] = {}, total{};
  SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) q[d] = queries[d] * kScale<Sharp>;
  const Vec largest = Sharp ? largest_logit(q, entries, 2 * kWidth, length) : Vec{};
  // A power of two that keeps the sum of the weights under 1, so that no sum of values overflows.
  const float shift = Sharp ? -1.0f - std::ilogb(length) : 0;
  const auto add = [&](auto count) SB_LAMBDA {
    Vec weights[count()];
    SB_UNROLLED_FOR (int i = 0; i < count.value; ++i)
      weights[i] = weight_of<Sharp>(q, entries + 2 * kWidth * i, largest, splat(shift));
    SB_UNROLLED_FOR (const Vec weight : weights) {
      total += weight;
      SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) sums[d] += weight * entries[kWidth + d];
      entries += 2 * kWidth;
    }
  };
  for (; length >= kTogether; length -= kTogether) add(std::integral_constant<int, kTogether>());
  for (; length; --length) add(std::integral_constant<int, 1>());
  SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) mixed[d] = sums[d] / total;
  return total * std::exp2(-shift);
}

void SB_KERNEL(attention_forward, const Tensor& qkv, const Tensor& result, const Tensor& saved) {
  with_type_of(qkv, [&](auto type) {
    using T = decltype(type);
    const Heads<T> heads(qkv, saved);
    const Image<T> out = result.required().image<T>(heads.output);
    const Index length = heads.length, pitch = heads.qkv.pitch;
    parallel_ranges(heads.count * heads.vectors, heads.count * heads.vectors * length * 16, [&](Range tasks) {
      const Scratch<> entries(2 * kWidth * length);
      bool sharp = false;
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index head = task / heads.vectors, first = task % heads.vectors * kLanes,
                    lanes = std::min(kLanes, length - first);
        if (task == tasks.begin || first == 0) {
          sharp = heads.is_sharp(head);
          const T* key = heads.at(heads.qkv, head, 0, 1);
          for (Index j = 0; j < length; ++j, key += pitch) {
            read_head(key, entries + 2 * kWidth * j);
            read_head(key + heads.output.c, entries + 2 * kWidth * j + kWidth);
          }
        }
        Vec queries[kWidth], mixed[kWidth];
        read_planar(heads.at(heads.qkv, head, first), pitch, lanes, queries);
        const Vec total = (sharp ? attend<true> : attend<false>)(queries, entries, length, mixed);
        for (int d = 0; d < kWidth; ++d) store(heads.saved_row(head, d) + first, mixed[d], lanes);
        write_planar(mixed, heads.at(out, head, first), out.pitch, lanes);
        for (Index i = 0; i < lanes; ++i) heads.saved_row(head, kWidth)[first + i] = std::log2(total[i]);
      }
    });
  });
}

// One vector of queries. Lanes past the end have no gradient, so they add nothing to the keys' and the values'.
struct Queries {
  Vec scaled[kWidth], grad_output[kWidth], largest, minus_log_total, expected, grad[kWidth];
};

// For each key it sweeps the queries, whose gradients it keeps in the cache.
template <bool Sharp, class T>
void backward_head(const Heads<T>& heads, Index head, const Image<T>& grad, const Image<T>& out, Queries* queries) {
  const Index length = heads.length, vectors = heads.vectors;
  const T* from = heads.at(heads.qkv, head, 0, 1);
  for_vectors(length, [&](Index first, Index lanes) {
    Queries& q = queries[first / kLanes] = Queries();
    read_planar(heads.at(heads.qkv, head, first), heads.qkv.pitch, lanes, q.scaled);
    read_planar(heads.at(grad, head, first), grad.pitch, lanes, q.grad_output);
    q.minus_log_total = -load(heads.saved_row(head, kWidth) + first, lanes);
    for (int d = 0; d < kWidth; ++d)
      q.scaled[d] *= kScale<Sharp>, q.expected += q.grad_output[d] * load(heads.saved_row(head, d) + first, lanes);
    if (Sharp) q.largest = largest_logit(q.scaled, from, heads.qkv.pitch, length);
  });
  T* to = heads.at(out, head, 0, 1);
  for (Index j = 0; j < length; ++j, from += heads.qkv.pitch, to += out.pitch) {
    float key[kWidth], value[kWidth];
    read_head(from, key), read_head(from + heads.output.c, value);
    Vec grad_key[kWidth] = {}, grad_value[kWidth] = {};
    for (Queries *q = queries, *const end = q + vectors; q != end; ++q) {
      const Vec weight = weight_of<Sharp>(q->scaled, key, q->largest, q->minus_log_total);
      // Summed as `expected` is, so that the two cancel exactly where one key has all the weight.
      const Vec grad_logit = weight * (add_products(Vec{}, q->grad_output, value) - q->expected);
      SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) {
        grad_value[d] += weight * q->grad_output[d];
        grad_key[d] += grad_logit * q->scaled[d];
        q->grad[d] += grad_logit * key[d];
      }
    }
    SB_UNROLLED_FOR (int d = 0; d < kWidth; ++d) {
      put(to + d, sum_lanes(grad_key[d]) * (0.5f / kScale<Sharp>));
      put(to + heads.output.c + d, sum_lanes(grad_value[d]));
    }
  }
  for_vectors(length, [&](Index first, Index lanes) {
    Queries& q = queries[first / kLanes];
    for (Vec& channel : q.grad) channel *= 0.5f;
    write_planar(q.grad, heads.at(out, head, first), out.pitch, lanes);
  });
}

// A thread takes whole heads.
void SB_KERNEL(attention_backward, const Tensor& qkv, const Tensor& saved, const Tensor& grad_output,
               const Tensor& grad_qkv) {
  with_type_of(qkv, [&](auto type) {
    using T = decltype(type);
    const Heads<T> heads(qkv, saved);
    const Image<T> grad = grad_output.required().image<T>(heads.output), out = grad_qkv.required().image<T>(heads.qkv);
    parallel_ranges(heads.count, heads.count * heads.vectors * heads.length * 32, [&](Range mine) {
      const Scratch<Queries> queries(heads.vectors);
      for (Index head = mine.begin; head < mine.end; ++head)
        (heads.is_sharp(head) ? backward_head<true, T> : backward_head<false, T>)(heads, head, grad, out, queries);
    });
  });
}

}  // namespace
}  // namespace sb
