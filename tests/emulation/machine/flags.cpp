// Words in global memory that blocks wait on.
#include "turnout/tile/ptx/flags.h"

#include "machine/fault.h"
#include "machine/scheduler.h"

namespace turnout::tile::ptx {

using namespace emulation;

void store_relaxed(uint32_t* to, uint32_t value) {
  *to = value;
  launch_state.polls_in_vain = 0;
}

void add_release(uint64_t* to, uint64_t value) {
  step_aside();
  *to += value;
  launch_state.polls_in_vain = 0;
}

uint64_t compare_and_swap(uint64_t* to, uint64_t expected, uint64_t value) {
  step_aside();
  const uint64_t old = *to;
  if (old == expected) *to = value;
  return old;
}

void poll_again() {
  constexpr uint64_t hopeless = 1 << 22;
  if (++launch_state.polls_in_vain > hopeless) {
    fault("deadlock: threads poll global memory, and no block that is running writes to it");
  }
  pause_for_poll();
}

}  // namespace turnout::tile::ptx
