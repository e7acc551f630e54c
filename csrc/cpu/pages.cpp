#include "binding.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace sb {
namespace {

// Asks Linux to back a dense tensor that has not been written yet with 2 MiB pages, as NumPy does. It is only advice.
void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr Index kPage = 2 << 20;
  const Index start = reinterpret_cast<Index>(tensor.address);
  const Index bytes = tensor.count() * (tensor.dtype == DType::kFloat32 ? 4 : 2);
  const Index first = round_up(start, kPage), end = (start + bytes) / kPage * kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}
SB_KERNEL(prefer_huge_pages);

}  // namespace
}  // namespace sb
