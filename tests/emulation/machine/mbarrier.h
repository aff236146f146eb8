// What copies do to mbarriers when they land.
#pragma once

#include "machine/state.h"

namespace turnout::emulation {

/// Faults unless `mbarrier_init` made one at `address` and nothing has overwritten it.
Mbarrier& find_mbarrier(Block& block, SharedAddress address);

void arrive(Mbarrier& barrier);

/// Adds to the bytes that the phase waits for. A copy that lands adds a negative number.
void expect_bytes(Mbarrier& barrier, int64_t bytes);

}  // namespace turnout::emulation
