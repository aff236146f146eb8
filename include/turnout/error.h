// The exceptions that Turnout throws. A call that throws ValueError or TypeError has written
// nothing, and the next call works.
#pragma once

#include <stdexcept>

#include "turnout/export.h"

namespace turnout {

/// An argument has the wrong shape, size, device or value.
struct TURNOUT_API ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// An argument has the wrong element type.
struct TURNOUT_API TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// The device is missing, is not one that Turnout runs on, or reported a failure.
struct TURNOUT_API DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace turnout
