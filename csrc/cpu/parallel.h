// Work on torch's own thread pool, and scratch memory for it.
#pragma once

#include <algorithm>
#include <memory>

#include "cpu/simd.h"
#include "entry_point.h"

namespace sb {

// 1 inside a part of a parallel loop.
Index thread_count();

// How many threads `work` (roughly, in vector operations) is worth: waking one costs a few microseconds.
inline Index threads_for(Index work) { return std::clamp<Index>(work / 20000, 1, thread_count()); }

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Part `part` of [0, count) cut into `parts` even runs.
inline Range share(Index count, Index parts, Index part) { return {count * part / parts, count * (part + 1) / parts}; }

// Calls body(block) for each run of `size` indices, and the shorter one that may end `run`.
template <class Body>
SB_INLINE void for_blocks(Range run, Index size, Body body) {
  for (Index first = run.begin; first < run.end; first += size) body(Range{first, std::min(run.end, first + size)});
}

// Calls body(group, part) for each group of `size` indices that meets `run`.
template <class Body>
SB_INLINE void for_groups(Range run, Index size, Body body) {
  for (Index group = run.begin / size; run.size() > 0 && group * size < run.end; ++group)
    body(group, Range{std::max(run.begin, group * size), std::min(run.end, (group + 1) * size)});
}

void run_parts(Index parts, void (*body)(Index, const void*), const void* context);

// Calls body(part) for each part; a thread takes a run of consecutive parts. An exception is rethrown in the caller.
// Sums are repeatable when each part has its own accumulator and the caller adds those in order.
template <class Body>
void parallel_parts(Index parts, const Body& body) {
  run_parts(parts, [](Index part, const void* context) { (*static_cast<const Body*>(context))(part); }, &body);
}

// Calls body(range) on one run of [0, count) for each thread that `work`, the total, is worth.
template <class Body>
void parallel_ranges(Index count, Index work, const Body& body) {
  const Index parts = std::min(count, threads_for(work));
  parallel_parts(parts, [&](Index part) { body(share(count, parts, part)); });
}

// Uninitialised memory, aligned to a cache line, from a stack that each thread keeps, so that it is warm and costs no
// page faults. Use it only as a local variable, or as a member of one.
class ScratchBytes {
 public:
  explicit ScratchBytes(Index bytes);
  ~ScratchBytes();
  ScratchBytes(const ScratchBytes&) = delete;
  ScratchBytes& operator=(const ScratchBytes&) = delete;

 protected:
  void* address_;

 private:
  Index taken_;  // from the stack; negative when the memory is the heap's
};

template <class T = float>
class Scratch : ScratchBytes {
 public:
  explicit Scratch(Index count) : ScratchBytes(count * Index(sizeof(T))) {}
  Scratch(Index count, T value) : Scratch(count) { std::fill_n(data(), count, value); }
  T* data() const { return static_cast<T*>(address_); }
  operator T*() const { return data(); }
};

}  // namespace sb
