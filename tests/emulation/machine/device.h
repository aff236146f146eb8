// The calling host thread's last error.
#pragma once

#include <cuda_runtime.h>

#include <string>

namespace turnout::emulation {

/// Each records an error for `cudaGetLastError`, and returns it.
cudaError_t fail(cudaError_t status);
cudaError_t fail_launch(std::string report);

}  // namespace turnout::emulation
