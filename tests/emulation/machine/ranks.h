// Several GPUs at once. Each is a host thread, and they take turns in an order that a seed decides.
#pragma once

#include <cstdint>

namespace turnout::emulation {

/// Whether the calling thread is between `turnout_emulation_enter_rank` and its `leave_rank`.
bool is_rank();

/// Returns when it is this rank's turn again. A rank that `waits` can do nothing until another has.
void pass_turn(bool waits);

/// The ranks' clock, which moves only while all of them wait. So a slow test misses no time limit.
uint64_t rank_nanoseconds();

}  // namespace turnout::emulation
