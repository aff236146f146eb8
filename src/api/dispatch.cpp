#include "api/dispatch.h"

#include "api/message.h"
#include "turnout/info.h"

#ifndef TURNOUT_WHY_NO_CUDA  // cmake/find_cuda.cmake gives the reason and the remedy.
#define TURNOUT_WHY_NO_CUDA "this is a build for tests: install it with pip"
#endif

namespace turnout {

const Backend& backend_for(Device device) {
  if (device == Device{}) {
#ifdef TURNOUT_EMULATED
    return cuda_backend();
#else
    return cpu_backend();
#endif
  }
  if (device.type != DeviceType::cuda || device.index < 0) {
    fail("device is ", device, "; use the CPU with index 0, or a CUDA device with index 0 or more");
  }
#ifdef TURNOUT_WITH_CUDA
  return cuda_backend();
#else
  fail<DeviceError>("device is ", device,
                    ", but Turnout was built without CUDA, because " TURNOUT_WHY_NO_CUDA
                    ", or use the CPU");
#endif
}

const GpuBackend& gpu_backend_for(Device device, const char* what) {
  if (!runs_gpu_kernels(device))
    fail<DeviceError>(what, " needs a GPU, but the weights are on ", device, "; move them");
  return static_cast<const GpuBackend&>(backend_for(device));
}

const char* version() { return TURNOUT_VERSION; }

bool built_with_cuda() {
#ifdef TURNOUT_WITH_CUDA
  return true;
#else
  return false;
#endif
}

std::string describe(Device device) { return backend_for(device).describe(device); }

}  // namespace turnout
