#include "cpu/parallel.h"

#include <exception>
#include <mutex>
#include <new>

namespace sb {
namespace {

// Two functions of torch's stable C interface, whose addresses Python finds at import.
int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*), void*);
int32_t (*torch_get_num_threads)(uint32_t*);

void SB_KERNEL(set_thread_pool, Index parallel_for, Index get_num_threads) {
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
  torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
}

constexpr std::align_val_t kLine{64};

// Reserved whole, but only the pages that a kernel has touched take memory.
struct Stack {
#ifdef __SANITIZE_ADDRESS__
  static constexpr Index kBytes = 0;  // every buffer from the heap, where the sanitizer guards its ends
#else
  static constexpr Index kBytes = 32 << 20;
#endif
  char* base = static_cast<char*>(operator new(kBytes, kLine));
  Index used = 0;
  ~Stack() { operator delete(base, kLine); }
};

Stack& stack() {
  thread_local Stack instance;
  return instance;
}

thread_local bool is_in_part = false;

}  // namespace

Index thread_count() {
  uint32_t count = 1;
  if (torch_get_num_threads && !is_in_part) torch_get_num_threads(&count);
  return count;
}

void run_parts(Index parts, void (*body)(Index, const void*), const void* context) {
  if (parts <= 1 || !torch_parallel_for) {
    for (Index part = 0; part < parts; ++part) body(part, context);
    return;
  }
  struct Job {
    decltype(body) run;
    const void* context;
    std::exception_ptr failure;
    std::mutex lock;
  } job{body, context, {}, {}};
  const auto run_range = [](int64_t begin, int64_t end, void* address) {
    Job& job = *static_cast<Job*>(address);
    const bool was_in_part = std::exchange(is_in_part, true);
    try {
      for (Index part = begin; part < end; ++part) job.run(part, job.context);
    } catch (...) {
      const std::lock_guard<std::mutex> guard(job.lock);
      job.failure = std::current_exception();
    }
    is_in_part = was_in_part;
  };
  if (torch_parallel_for(0, parts, 1, run_range, &job)) throw std::runtime_error("torch's thread pool failed");
  if (job.failure) std::rethrow_exception(job.failure);
}

ScratchBytes::ScratchBytes(Index bytes) : taken_(round_up(bytes, Index(kLine))) {
  Stack& s = stack();
  if (bytes >= 0 && bytes < Stack::kBytes - s.used) {
    address_ = s.base + s.used;
    s.used += taken_;
  } else {
    address_ = operator new(size_t(bytes), kLine);
    taken_ = -1;
  }
}

ScratchBytes::~ScratchBytes() {
  if (taken_ < 0) operator delete(address_, kLine);
  else stack().used -= taken_;
}

}  // namespace sb
