// How a kernel is started. The tests put a header of the same name first, which runs the kernels on the host.
#pragma once

#include <cuda_runtime.h>

#include <climits>

#include "cuda/grid.h"

namespace sb {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(cudaGetErrorString(status));
}

// Starts at least `threads` threads, in whole blocks.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Index threads, Stream stream, Arguments... arguments) {
  const Index blocks = ceil_div<Index>(threads, kBlock);
  require(blocks <= INT_MAX, "the tensors are too large for one launch");
  check(cudaSetDevice(stream.device));  // this module has a runtime of its own, beside torch's
  kernel<<<unsigned(blocks), kBlock, 0, reinterpret_cast<cudaStream_t>(stream.handle)>>>(arguments...);
  check(cudaGetLastError());
}

// Throws if the driver is too old for this build, or if the build has no code for the device.
template <class Kernel>
void require_runnable(Kernel kernel, int device) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(device));
  check(cudaFuncGetAttributes(&attributes, kernel));
}

}  // namespace sb
