// Lets Python ask, on import, whether this build can run on a device.
#include <cuda/launch.h>

namespace sb {
namespace {

__global__ void nothing() {}

void SB_KERNEL(check_device, int device) { require_runnable(nothing, device); }

}  // namespace
}  // namespace sb
