// A running hash of memory, cheap enough to take of all a model's weights in each call.
#include <algorithm>
#include <cstring>

#include "entry_point.h"

namespace sb {
namespace {

constexpr Index kLine = 64, kWhole = 16 << 10, kSamples = 8;

// Every word gets a factor of its own, so that swapped words differ. Evenly spaced ones would let changes cancel.
uint64_t hash(const uint8_t* bytes, Index count) {
  uint64_t sum = 0;
  for (Index i = 0; i < count / 4; ++i) {
    uint32_t word;
    std::memcpy(&word, bytes + 4 * i, 4);
    const uint32_t step = uint32_t(i) * 0x9e3779b1u;
    sum += uint64_t(word) * ((step ^ step >> 15) | 1);
  }
  for (Index i = count / 4 * 4; i < count; ++i) sum = sum * 257 + bytes[i];
  return sum;
}

// Reads up to kWhole bytes whole, and of more only kSamples lines, the first and the last among them.
void SB_KERNEL(add_to_digest, const Tensor& memory, const Tensor& digest) {
  const Index count = memory.required().count();
  const uint8_t* const bytes = memory.dense<uint8_t>(count);
  int64_t& total = *digest.required().dense<int64_t>(1);
  const auto add = [&](uint64_t part) { total = int64_t(uint64_t(total) * 0x100000001b3u + part); };
  if (count <= kWhole) return add(hash(bytes, count));
  for (Index i = 0; i < kSamples; ++i) add(hash(bytes + (count - kLine) * i / (kSamples - 1), kLine));
}

}  // namespace
}  // namespace sb
