// The report of a block that can make no progress.
#pragma once

#include <string>

#include "machine/state.h"

namespace turnout::emulation {

/// A line for each run of threads that wait on the same thing.
std::string describe_deadlock(const Block& block);

}  // namespace turnout::emulation
