// Stands in for the header of the same name under include/, which has the contracts.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

uint64_t load_acquire_system(const uint64_t* from);
void store_release_system(uint64_t* to, uint64_t value);
void fence_system();
uint64_t nanoseconds();
void poll_system_again();

}  // namespace turnout::tile::ptx
