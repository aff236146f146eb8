// Words that other ranks or the host's threads write and wait on.
#include "turnout/tile/ptx/system.h"

#include <atomic>
#include <chrono>
#include <thread>

#include "machine/ranks.h"
#include "machine/scheduler.h"

namespace turnout::tile::ptx {

using namespace emulation;

uint64_t load_acquire_system(const uint64_t* from) {
  return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

void store_release_system(uint64_t* to, uint64_t value) {
  __atomic_store_n(to, value, __ATOMIC_RELEASE);
  launch_state.pause = Pause::after_signal;
  step_aside();
}

void fence_system() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  step_aside();
}

uint64_t nanoseconds() {
  const std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
  return is_rank() ? rank_nanoseconds() : static_cast<uint64_t>(now.count());
}

void poll_system_again() {
  if (launch_state.pause == Pause::none) launch_state.pause = Pause::waiting;
  if (!is_rank()) std::this_thread::yield();
  pause_for_poll();
}

}  // namespace turnout::tile::ptx
