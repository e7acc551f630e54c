// The shape of every launch. Threads cooperate only within a warp, and all 32 lanes take part when they do.
#pragma once

#include "entry_point.h"

namespace sb {

constexpr int kWarp = 32, kBlock = 128;
constexpr unsigned kAllLanes = 0xffffffffu;

// torch's current device and stream.
struct Stream {
  SB_FIELDS(int device; Index handle);
};

}  // namespace sb
