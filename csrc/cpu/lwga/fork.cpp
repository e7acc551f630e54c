// whole + its groups of channels side by side, on channels-last maps that are all in fp32 or all in bf16.
#include "cpu/bfloat16.h"

namespace sb {
namespace {

void SB_KERNEL(add_groups, const Tensor& whole, const std::vector<Tensor>& groups, const Tensor& result) {
  with_type_of(whole, [&](auto type) {
    using T = decltype(type);
    const Image<T> in = whole.image<T>(), out = result.required().image<T>(in);
    require(!groups.empty() && in.c % Index(groups.size()) == 0, "the groups do not divide the channels");
    const Index width = in.c / Index(groups.size());
    std::vector<Image<T>> parts;
    for (const Tensor& group : groups) parts.push_back(group.required().image<T>({in.n, width, in.h, in.w}));
    parallel_ranges(in.pixels(), whole.count() / 4, [&](Range pixels) {
      for (Index pixel = pixels.begin; pixel < pixels.end; ++pixel) {
        const T* from = in.pixel(pixel);
        T* to = out.pixel(pixel);
        for (const Image<T>& part : parts) {
          for_vectors(width, [&, own = part.pixel(pixel)](Index c, Index lanes)
                                 SB_LAMBDA { store(to + c, load(from + c, lanes) + load(own + c, lanes), lanes); });
          from += width, to += width;
        }
      }
    });
  });
}

}  // namespace
}  // namespace sb
