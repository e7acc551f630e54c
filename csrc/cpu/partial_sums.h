// A sum over several threads that comes out the same on every run.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace sb {

// Adds `count` rows of `size` to `totals`, in order.
template <class T>
void add_rows(const T* rows, Index count, Index size, double* totals) {
  for (Index row = 0; row < count; ++row)
    for (Index i = 0; i < size; ++i) totals[i] += rows[row * size + i];
}

// Part 0 adds into the total itself, and each other part into a copy of its own.
class PartialSums {
 public:
  PartialSums(float* total, Index size, Index parts)
      : total_(total), size_(total ? size : 0), parts_(parts), copies_((parts - 1) * padded(size_)) {
    parallel_ranges(size_, size_ * parts / 8, [&](Range run) {
      for (Index part = 0; part < parts; ++part) zero_floats(of(part) + run.begin, run.size());
    });
  }

  float* of(Index part) const { return part && total_ ? copies_ + (part - 1) * padded(size_) : total_; }

  void add_up() const {
    parallel_ranges(size_, size_ * (parts_ - 1) / 4, [&](Range run) {
      for (Index part = 1; part < parts_; ++part) {
        float* const to = total_ + run.begin;
        const float* const from = of(part) + run.begin;
        for_vectors(run.size(), [&](Index i, Index lanes)
                                    SB_LAMBDA { store(to + i, load(to + i, lanes) + load(from + i, lanes), lanes); });
      }
    });
  }

 private:
  float* total_;
  Index size_, parts_;
  Scratch<> copies_;
};

}  // namespace sb
