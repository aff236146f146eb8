// Memory through which a kernel talks to other GPUs or to the host. Each call is one thread's.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// Acquires what was released with the value that it sees.
TURNOUT_DEVICE uint64_t load_acquire_system(const uint64_t* from) {
  uint64_t value = 0;
  asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

/// Releases the writes that this thread has made or acquired.
TURNOUT_DEVICE void store_release_system(uint64_t* to, uint64_t value) {
  asm volatile("st.release.sys.global.b64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

/// Makes a later relaxed atomic a release, and an earlier one an acquire.
TURNOUT_DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

/// A clock for time limits. It may tick as rarely as once a microsecond.
TURNOUT_DEVICE uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// Belongs in every loop that waits on such memory. The emulation lets other ranks run here.
TURNOUT_DEVICE void poll_system_again() {}

}  // namespace turnout::tile::ptx
