// Lets Python ask, on import, whether this build can run on a device.
#include <cuda/launch.h>

namespace sb {
namespace {

__global__ void nothing() {}

void check_device(int device) { require_runnable(nothing, device); }
SB_KERNEL(check_device);

}  // namespace
}  // namespace sb
