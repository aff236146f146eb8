#include "machine/mbarrier.h"

#include <cstdlib>
#include <cstring>

#include "machine/card.h"
#include "machine/fault.h"
#include "machine/scheduler.h"
#include "turnout/tile/ptx/barrier.h"

namespace turnout::emulation {
namespace {

constexpr int64_t max_count = (1 << 20) - 1;

/// What an mbarrier's eight bytes of shared memory hold.
struct Handle {
  static constexpr uint32_t valid = 0x7FC0BA22;
  uint32_t tag;
  uint32_t index;
};

uint8_t* handle_bytes(Block& block, SharedAddress address) {
  return block.shared.at(address, sizeof(Handle), sizeof(Handle), "an mbarrier");
}

void complete_phase_if_ready(Mbarrier& barrier) {
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return;
  ++barrier.phase;
  barrier.missing_arrivals = barrier.arrivals;
  for (Thread* waiter : barrier.waiters) wake(*waiter);
  barrier.waiters.clear();
}

}  // namespace

Mbarrier& find_mbarrier(Block& block, SharedAddress address) {
  Handle handle;
  std::memcpy(&handle, handle_bytes(block, address), sizeof(handle));
  if (handle.tag != Handle::valid || handle.index >= block.mbarriers.size()) {
    fault("the mbarrier at byte ", address - SharedMemory::first_address,
          " is not initialized, or was overwritten");
  }
  return block.mbarriers[handle.index];
}

void arrive(Mbarrier& barrier) {
  if (barrier.missing_arrivals == 0) {
    fault("phase ", barrier.phase, " of the mbarrier at byte ",
          barrier.address - SharedMemory::first_address, " gets more than its ", barrier.arrivals,
          " arrivals");
  }
  --barrier.missing_arrivals;
  complete_phase_if_ready(barrier);
}

void expect_bytes(Mbarrier& barrier, int64_t bytes) {
  barrier.missing_bytes += bytes;
  if (std::abs(barrier.missing_bytes) > max_count) {
    fault("an mbarrier counts ", barrier.missing_bytes, " bytes, and the limit is ", max_count);
  }
  complete_phase_if_ready(barrier);
}

}  // namespace turnout::emulation

namespace turnout::tile::ptx {

using namespace emulation;

void mbarrier_init(SharedAddress barrier, int arrivals) {
  if (arrivals < 1 || arrivals > max_count) {
    fault("mbarrier_init got ", arrivals, " arrivals, and takes 1 to ", max_count);
  }
  Block& block = *current->block;
  const Handle handle = {Handle::valid, static_cast<uint32_t>(block.mbarriers.size())};
  std::memcpy(handle_bytes(block, barrier), &handle, sizeof(handle));
  Mbarrier& state = block.mbarriers.emplace_back();
  state.address = barrier;
  state.arrivals = arrivals;
  state.missing_arrivals = arrivals;
}

void mbarrier_arrive(SharedAddress barrier, bool arrives) {
  if (!arrives) return;
  arrive(find_mbarrier(*current->block, barrier));
  // Whoever was waiting may now reuse memory that this warp should have finished with.
  step_aside();
}

void mbarrier_arrive_expect(SharedAddress barrier, uint32_t bytes) {
  require(has_tma(), "mbarrier_arrive_expect");
  Mbarrier& state = find_mbarrier(*current->block, barrier);
  expect_bytes(state, bytes);
  arrive(state);
}

bool mbarrier_test(SharedAddress barrier, uint32_t parity) {
  return find_mbarrier(*current->block, barrier).phase % 2 != parity;
}

void mbarrier_wait(SharedAddress barrier, uint32_t parity) {
  if (parity > 1) fault("mbarrier_wait got parity ", parity, ", and takes 0 or 1");
  Block& block = *current->block;
  // As on the GPU, a thread that sleeps through two phases misses both.
  while (true) {
    Mbarrier& state = find_mbarrier(block, barrier);
    if (state.phase % 2 != parity) return;
    state.waiters.push_back(current);
    suspend({Wait::mbarrier, static_cast<uint32_t>(&state - block.mbarriers.data())});
  }
}

}  // namespace turnout::tile::ptx
