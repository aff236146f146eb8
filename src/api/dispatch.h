// Which back end serves a device.
#pragma once

#include "core/backend.h"
#include "turnout/tensor.h"

namespace turnout {

/// Throws DeviceError if this build has none for the device.
const Backend& backend_for(Device device);

/// Throws DeviceError, which starts with `what`, unless the device is a GPU.
const GpuBackend& gpu_backend_for(Device device, const char* what);

/// Whether the CUDA kernels serve the device. In an emulated build, they serve the CPU.
constexpr bool runs_gpu_kernels([[maybe_unused]] Device device) {
#ifdef TURNOUT_EMULATED
  return true;
#else
  return device.type == DeviceType::cuda;
#endif
}

}  // namespace turnout
