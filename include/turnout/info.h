// What this build of the library is, and what it would run on.
#pragma once

#include <string>

#include "turnout/export.h"
#include "turnout/tensor.h"

namespace turnout {

/// "major.minor.patch"
TURNOUT_API const char* version();

/// Whether the GPU kernels were compiled in. Does not touch the driver.
TURNOUT_API bool built_with_cuda();

/// One line, for people, on a device and the instructions in use. Throws DeviceError, with the
/// reason, if Turnout cannot run there.
TURNOUT_API std::string describe(Device device);

}  // namespace turnout
