// The rule by which a layer's kernels overlap.
#pragma once

#include "turnout/tile/ptx/barrier.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

/// Waits for the previous kernel, and only then lets the next one start. So a kernel that is
/// running knows that everything before its predecessor is complete, and may read that at once.
TURNOUT_DEVICE void follow_previous_kernel() {
  ptx::wait_for_previous_kernel();
  ptx::launch_dependents();
}

}  // namespace turnout::cuda
