// Stands in for the header of the same name under include/, which has the contracts.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

void cluster_sync();
void arrive_at_peer(SharedAddress barrier, bool arrives);
void send_to_peer(SharedAddress to, uint32_t value, SharedAddress barrier);
void tma_multicast(SharedAddress to, const void* from, uint32_t bytes, SharedAddress barrier,
                   Eviction eviction);

}  // namespace turnout::tile::ptx
