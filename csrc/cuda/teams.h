// How channels are spread over threads.
//
// A thread holds one pack of channels. The packs of an offset group go to teams of 1, 2, 4 ... 32 neighbouring lanes.
// A team's lanes all sample at the same places, so each works out a different place and shows it to the others.
#pragma once

#include "cuda/values.h"

namespace sb {

__device__ __forceinline__ Index thread_index() { return Index(blockIdx.x) * kBlock + threadIdx.x; }

// The smallest power of two that holds `count` lanes, or a whole warp.
inline int lanes_for(Index count) {
  int lanes = 1;
  while (lanes < count && lanes < kWarp) lanes *= 2;
  return lanes;
}

// One thread's share of a pixel.
struct Seat {
  Index group, chunk;  // a group too wide for one team is cut into chunks
  Index channel;       // the first of its pack
  int rank;            // within the team
  bool has_team, has_channels;
};

struct Teams {
  Index groups, group_channels, chunks, seats;
  int pack, size;

  Teams(Index channels, Index groups, int pack) : groups(groups), group_channels(channels / groups), pack(pack) {
    size = lanes_for(group_channels / pack);
    chunks = ceil_div<Index>(group_channels / pack, size);
    seats = groups * chunks * size;
  }

  SB_SHARED Seat seat(Index index, bool wanted) const {
    const Index group = index / (chunks * size), within = index % (chunks * size);
    const bool has_team = wanted && group < groups;
    return {group,
            within / size,
            group * group_channels + within * pack,
            int(within) & (size - 1),
            has_team,
            has_team && within * pack < group_channels};
  }
};

// Shows `mine` to the team, and gives what each member showed, by rank. It lasts until the next call.
template <class Item>
__device__ __forceinline__ const Item* share(const Item& mine, int rank) {
  __shared__ Item board[kBlock];
  __syncwarp();
  board[threadIdx.x] = mine;
  __syncwarp();
  return board + (threadIdx.x - rank);
}

// Sums over the lanes whose numbers differ only in the bits from `low` up to, but without, `high`.
__device__ __forceinline__ float lane_sum(float value, int low, int high) {
#pragma unroll
  for (int bit = 1; bit < kWarp; bit *= 2)
    if (bit >= low && bit < high) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

// Calls `function(value, size)` with the maps' element type and, as a type, the number of channels in a pack: 16
// bytes' worth if every pack of every map then starts on a multiple of 16 bytes, and otherwise one.
template <class Function>
void with_packs(const Tensor& first, const Tensor& second, Index groups, Function function) {
  with_type(first.dtype, [&](auto value) {
    using T = decltype(value);
    constexpr int kWide = 16 / sizeof(T);
    bool wide = first.shape().c / groups % kWide == 0;
    for (const Image<T>& map : {first.image<T>(), second.image<T>()})
      wide = wide && reinterpret_cast<uintptr_t>(map.data) % 16 == 0 && map.pitch % kWide == 0;
    if (wide) function(value, std::integral_constant<int, kWide>());
    else function(value, std::integral_constant<int, 1>());
  });
}

// Dense fp32 values by channel, which are read and written in packs too.
inline float* by_channel(const Tensor& tensor, Index count) {
  require(reinterpret_cast<uintptr_t>(tensor.address) % 16 == 0, "expected a tensor aligned to 16 bytes");
  return tensor.dense(count);
}

}  // namespace sb
