// Brings the next block of work into the cache while this one is being computed.
#pragma once

#include "cpu/parallel.h"

namespace sb {

class Prefetcher {
 public:
  // Queues a run of a map's pixels, or as much of it as exists. Takes up to kCapacity runs.
  void add(const Image<float>& map, Range pixels) {
    pixels = {std::max<Index>(0, pixels.begin), std::min(pixels.end, map.pixels())};
    if (count_ == kCapacity || pixels.size() <= 0) return;
    const bool sliced = map.pitch > map.c && map.c >= kLine;
    runs_[count_++] = {map.pixel(pixels.begin), sliced ? map.c : pixels.size() * map.pitch, map.pitch, sliced ? pixels.size() : 1};
  }

  // Fetches about as many lines as memory can deliver in this many cycles.
  void advance(Index cycles) {
    for (Index lines = std::min<Index>(cycles / 8, 96); lines > 0 && current_ < count_;) {
      Run& run = runs_[current_];
      for (; lines > 0 && done_ < run.length; --lines, done_ += kLine) __builtin_prefetch(run.start + done_, 0, 2);
      if (done_ < run.length) return;
      done_ = 0, run.start += run.pitch, current_ += --run.rows == 0;
    }
  }

 private:
  static constexpr Index kCapacity = 6, kLine = 16;
  struct Run {
    const float* start;
    Index length, pitch, rows;
  } runs_[kCapacity];
  Index count_ = 0, current_ = 0, done_ = 0;
};

}  // namespace sb
