// What all kinds of copy share.
#pragma once

#include "machine/state.h"

namespace turnout::emulation {

/// Faults if the block has ended: on the GPU its shared memory would be another block's by now.
Mbarrier& barrier_of_landed_copy(Block& block, SharedAddress barrier);

}  // namespace turnout::emulation
