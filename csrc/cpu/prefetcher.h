// Brings the next block of work into the cache while this one is being computed. The microkernel does the fetching, a
// little in each step of its loop: a burst of requests would stall it.
#pragma once

#include "cpu/parallel.h"

namespace sb {

class Prefetcher {
 public:
  // Queues a run of a map's pixels, or as much of it as exists. Takes up to kCapacity runs.
  template <class T>
  void add(const Image<T>& map, Range pixels) {
    pixels = {std::max<Index>(0, pixels.begin), std::min(pixels.end, map.pixels())};
    if (count_ == kCapacity || pixels.size() <= 0 || map.pitch > 2 * map.c) return;
    runs_[count_++] = {Index(map.pixel(pixels.begin)), Index(map.pixel(pixels.end))};
  }

  void add(Range addresses) {
    if (count_ < kCapacity && addresses.size() > 0) runs_[count_++] = addresses;
  }

  // The address at which the next `bytes` to fetch begin, or 0 when there are none.
  Index take(Index bytes) {
    if (current_ == count_) return 0;
    Range& run = runs_[current_];
    const Index start = run.begin;
    current_ += (run.begin += bytes) >= run.end;
    return start;
  }

 private:
  static constexpr Index kCapacity = 6;
  Range runs_[kCapacity];
  Index count_ = 0, current_ = 0;
};

}  // namespace sb
