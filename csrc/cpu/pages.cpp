#include "cpu/pages.h"

#include "entry_point.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace sb {

void advise_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Index kPage = 2 << 20;
  const Index first = round_up(Index(data), kPage), end = (Index(data) + bytes) / kPage * kPage;
  if (bytes >= 2 * kPage) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

namespace {

// For a dense floating-point tensor.
void SB_KERNEL(prefer_huge_pages, const Tensor& tensor) {
  advise_huge_pages(tensor.address, tensor.count() * (tensor.dtype == DType::kFloat32 ? 4 : 2));
}

}  // namespace
}  // namespace sb
