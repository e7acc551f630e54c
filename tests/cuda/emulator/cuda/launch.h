// Stands in for csrc/cuda/launch.h, and runs the same kernels on the host, where sanitizers can watch them.
//
// Each lane of a warp is a fiber that runs alone until its next warp operation, so a missing __syncwarp shows as a
// wrong result. Warps and lanes take their turns in a shuffled order, so atomics land differently on each launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>

#include "cuda/grid.h"

#undef __shared__
#undef __launch_bounds__
#define __shared__ static
#define __launch_bounds__(...)

inline uint3 threadIdx, blockIdx;

namespace sb {

class Warp {
 public:
  static Warp& get() {
    static Warp warp;
    return warp;
  }

  void run(Index threads, std::function<void()> body) {
    body_ = std::move(body);
    for (const int warp : shuffled(ceil_div<Index>(threads, kBlock) * (kBlock / kWarp))) {
      blockIdx.x = warp / (kBlock / kWarp);
      const std::vector<int> order = shuffled(kWarp);
      int finished = 0;
      for (turn_ = 0; finished == 0; ++turn_)
        for (const int lane : order) {
          threadIdx.x = warp % (kBlock / kWarp) * kWarp + lane;
          resume(lanes_[lane]);
          finished += lanes_[lane].finished;
        }
      if (finished != kWarp) {
        std::fputs("some lanes of a warp left while others waited for them\n", stderr);
        std::abort();
      }
    }
  }

  // Waits for every lane, and gives the values that they brought.
  const float* meet(float value) {
    float* values = values_[turn_ % 2];
    values[threadIdx.x % kWarp] = value;
    suspend(false);
    return values;
  }

 private:
  struct Lane {
    ucontext_t context;
    std::vector<char> stack = std::vector<char>(1 << 16);
    bool finished;
  };

  Warp() {
    for (Lane& lane : lanes_) {
      getcontext(&lane.context);
      lane.context.uc_stack = {lane.stack.data(), 0, lane.stack.size()};
      makecontext(&lane.context, serve, 0);
      lane.context.uc_stack = {};  // or AddressSanitizer would forget the stack's red zones at each switch
    }
  }

  static void serve() {
    Warp& warp = get();
    __sanitizer_finish_switch_fiber(nullptr, &warp.host_stack_, &warp.host_size_);
    for (;;) {
      warp.body_();
      warp.suspend(true);
    }
  }

  void resume(Lane& lane) {
    void* frames;
    __sanitizer_start_switch_fiber(&frames, lane.stack.data(), lane.stack.size());
    swapcontext(&host_, &lane.context);
    __sanitizer_finish_switch_fiber(frames, nullptr, nullptr);
  }

  void suspend(bool finished) {
    Lane& lane = lanes_[threadIdx.x % kWarp];
    lane.finished = finished;
    void* frames;
    __sanitizer_start_switch_fiber(&frames, host_stack_, host_size_);
    swapcontext(&lane.context, &host_);
    __sanitizer_finish_switch_fiber(frames, &host_stack_, &host_size_);
  }

  std::vector<int> shuffled(Index count) {
    std::vector<int> values(count);
    std::iota(values.begin(), values.end(), 0);
    std::shuffle(values.begin(), values.end(), random_);
    return values;
  }

  Lane lanes_[kWarp];
  ucontext_t host_{};
  const void* host_stack_;
  size_t host_size_;
  std::function<void()> body_;
  std::minstd_rand random_;
  float values_[2][kWarp];
  Index turn_;
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Index threads, Stream, Arguments... arguments) {
  Warp::get().run(threads, [=] { kernel(arguments...); });
}

template <class Kernel>
void require_runnable(Kernel, int) {}

}  // namespace sb

inline void __syncwarp() { sb::Warp::get().meet(0); }

inline float __shfl_xor_sync(unsigned, float value, int bits) {
  const float* values = sb::Warp::get().meet(value);
  return values[threadIdx.x % sb::kWarp ^ bits];
}

inline bool __any_sync(unsigned, bool value) {
  const float* values = sb::Warp::get().meet(value);
  return std::count(values, values + sb::kWarp, 1.0f);
}

inline unsigned long long atomicAdd(unsigned long long* address, unsigned long long amount) {
  return std::exchange(*address, *address + amount);
}
