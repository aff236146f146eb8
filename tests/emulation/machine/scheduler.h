// Runs a launch: decides, from a seed, which warp runs next and when asynchronous work completes.
// Callers hold the device's lock, since there is one launch at a time.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <functional>

#include "machine/state.h"

namespace turnout::emulation {

/// Why a launch lets other ranks run.
enum class Pause { none, after_signal, waiting };

struct Grid {
  KernelCall call;
  unsigned blocks;
  int threads;
  uint32_t shared_bytes;
  uint64_t seed;
  bool clustered;
  std::function<void(Pause)> run_other_ranks;
};

/// What holds for the whole of the running launch.
struct LaunchState {
  int elected_lane = 0;
  bool waited_for_previous_kernel = false;
  uint64_t polls_in_vain = 0;
  Pause pause = Pause::none;
};

/// Throws Fault if a thread faults or the launch deadlocks.
void run_grid(const Grid& grid);

/// Frees the stacks that launches keep for each other.
void release_blocks();

// The rest is for the wrappers, which run on the fiber of `current`.

extern Thread* current;
extern LaunchState launch_state;

/// Returns after a `wake`.
void suspend(Wait reason);
void wake(Thread& thread);

/// Lets other warps overtake this one.
void step_aside();
/// Returns after the latency of a wgmma.
void pause_for_wgmma();
/// Returns after the latency of a load.
void pause_for_poll();
/// Calls `land`, outside any thread, after the latency of a copy.
void after_copy(std::function<void()> land);

/// All lanes call this with the same `name`. It returns true in the last to arrive, which acts for
/// the warp and then calls `release_lanes`; only then does it return in the others.
bool gather_lanes(const char* name);
void release_lanes();

}  // namespace turnout::emulation
