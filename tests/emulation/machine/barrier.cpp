// Named barriers, the proxy fence and PDL.
#include "turnout/tile/ptx/barrier.h"

#include "machine/fault.h"
#include "machine/scheduler.h"

namespace turnout::tile::ptx {

using namespace emulation;

namespace {

void join_barrier(int id, int threads, bool waits) {
  Block& block = *current->block;
  if (id < 0 || id >= std::ssize(block.named_barriers) || threads <= 0 ||
      threads % warp_threads != 0) {
    fault("got barrier ", id, " and ", threads,
          " threads, but there are only barriers 0 to 15 and whole warps");
  }
  if (!gather_lanes(waits ? "bar_sync" : "bar_arrive")) return;

  NamedBarrier& barrier = block.named_barriers[id];
  if (barrier.arrived > 0 && barrier.threads != threads) {
    fault("this warp expects ", threads, " threads at barrier ", id, ", and others expect ",
          barrier.threads);
  }
  barrier.threads = threads;
  barrier.arrived += warp_threads;
  if (barrier.arrived < threads) {
    if (waits) {
      barrier.waiters.push_back(current);
      suspend({Wait::named_barrier, static_cast<uint32_t>(id)});
    }
  } else {
    barrier.arrived = 0;
    for (Thread* waiter : barrier.waiters) wake(*waiter);
    barrier.waiters.clear();
    step_aside();  // Or the last warp to arrive would always be the first to leave.
  }
  release_lanes();
}

}  // namespace

void bar_sync(int id, int threads) { join_barrier(id, threads, true); }

void bar_arrive(int id, int threads) { join_barrier(id, threads, false); }

void block_sync() { bar_sync(0, static_cast<int>(current->block->warps.size()) * warp_threads); }

void fence_proxy_async() { current->block->shared.fence(); }

void wait_for_previous_kernel() { launch_state.waited_for_previous_kernel = true; }

}  // namespace turnout::tile::ptx
