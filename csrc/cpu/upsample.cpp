// Repeats each pixel of a channels-last map in fp32 or bf16 twice, both ways. Threads take runs of the small map's
// rows.
#include "cpu/reformat.h"
#include "entry_point.h"

namespace sb {
namespace {

// Calls body(a vector of the small map, its four places in the large one, lanes).
template <class Body>
void for_squares(const Tensor& small_map, const Tensor& large_map, Body body) {
  with_type_of(small_map, [&](auto type) {
    using T = decltype(type);
    const Image<T> small = small_map.image<T>();
    const Image<T> large = large_map.required().image<T>({small.n, small.c, 2 * small.h, 2 * small.w});
    parallel_ranges(small.n * small.h, small_map.count() / 2, [=](Range rows) {
      for (Index row = rows.begin; row < rows.end; ++row)
        for (Index x = 0; x < small.w; ++x) {
          T *const pixel = small.pixel(row * small.w + x), *const top = large.pixel(2 * (row * large.w + x));
          T* const bottom = top + large.w * large.pitch;
          for_vectors(small.c, [&](Index c, Index lanes) SB_LAMBDA {
            T* const square[] = {top + c, top + large.pitch + c, bottom + c, bottom + large.pitch + c};
            body(pixel + c, square, lanes);
          });
        }
    });
  });
}

void SB_KERNEL(upsample_forward, const Tensor& input, const Tensor& result) {
  for_squares(input, result, [](const auto* from, const auto& square, Index lanes) SB_LAMBDA {
    const Vec value = load(from, lanes);
    for (auto* to : square) store_copy<std::decay_t<decltype(*from)>>(to, value, lanes);
  });
}

void SB_KERNEL(upsample_backward, const Tensor& grad_output, const Tensor& grad_input) {
  for_squares(grad_input, grad_output, [](auto* to, const auto& square, Index lanes) SB_LAMBDA {
    const auto at = [&](int i) SB_LAMBDA { return load(square[i], lanes); };
    store(to, (at(0) + at(1)) + (at(2) + at(3)), lanes);
  });
}

}  // namespace
}  // namespace sb
