#include "machine/scheduler.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "machine/card.h"
#include "machine/deadlock.h"
#include "machine/fault.h"
#include "machine/ranks.h"

dim3 threadIdx;
dim3 blockIdx;
dim3 blockDim;
dim3 gridDim;

namespace turnout::emulation {

Thread* current = nullptr;
LaunchState launch_state;

namespace {

/// A warp's turn, or else a copy that lands.
struct Event {
  uint64_t tick;
  Block* block;
  Warp* warp;
  std::function<void()> land;
};

bool later(const Event& a, const Event& b) { return a.tick > b.tick; }

struct Schedule {
  Grid grid = {};
  std::mt19937_64 random;
  std::vector<Event> events;  ///< A heap, earliest first.
  uint64_t tick = 0;
  uint64_t copy_ticks = 0;
  uint64_t wgmma_ticks = 0;
  unsigned first_block = 0;
  unsigned blocks_started = 0;
  std::string failure;
};

Schedule schedule;
Fiber host;
std::list<Block> spare_blocks;  // Kept between launches, for their stacks.

/// The blocks that a launch has resident.
class Residents : public std::list<Block> {
 public:
  explicit Residents(unsigned count) {
    if (spare_blocks.size() < count) spare_blocks.resize(count);
    splice(end(), spare_blocks, spare_blocks.begin(), std::next(spare_blocks.begin(), count));
  }
  ~Residents() { spare_blocks.splice(spare_blocks.begin(), *this); }
};

// A long tail, so that any operation is sometimes overtaken by many that started after it.
uint64_t latency(uint64_t least) {
  const uint64_t bits = schedule.random();
  return least + (bits >> 8) % (least << (bits & 7) % 6);
}

// Warps mostly run until all are stuck before any asynchronous work completes. Now and then one
// stalls for as long as that work takes.
uint64_t turn_delay() {
  const uint64_t bits = schedule.random();
  return bits % 16 == 0 ? latency(schedule.copy_ticks) : 1 + (bits >> 4) % 16;
}

void enqueue(uint64_t delay, Block& block, Warp* warp, std::function<void()> land = {}) {
  ++block.queued_events;
  schedule.events.push_back({schedule.tick + delay, &block, warp, std::move(land)});
  std::push_heap(schedule.events.begin(), schedule.events.end(), later);
}

void give_turn(Warp& warp, uint64_t delay) {
  warp.has_turn = true;
  enqueue(delay, *warp.threads->block, &warp);
}

// Lanes hand over to each other directly, and to the host when none can run.
Fiber& next_fiber(Warp& warp) {
  if (warp.runnable == 0) return host;
  const int lane =
      warp.descending ? 31 - std::countl_zero(warp.runnable) : std::countr_zero(warp.runnable);
  warp.runnable &= ~(1U << lane);
  current = &warp.threads[lane];
  threadIdx.x = current->index;
  return current->fiber;
}

void yield() {
  Thread& thread = *current;
  thread.fiber.switch_to(next_fiber(*thread.warp));
}

void pause_for(uint64_t ticks) {
  current->warp->paused |= 1U << current->lane;
  current->warp->pause_ticks = ticks;
  yield();
}

void run_thread() {
  Thread& thread = *current;
  try {
    schedule.grid.call.invoke(schedule.grid.call);
    if (thread.wgmma_started > thread.warp->wgmmas_done) {
      fault("the thread ended with a wgmma that no wgmma_wait covers");
    }
  } catch (const Fault& error) {
    schedule.failure = "thread " + std::to_string(thread.index) + ": " + error.what();
    thread.warp->runnable = 0;
  }
  thread.wait = {Wait::ended};
  --thread.block->live_threads;
  thread.fiber.leave_for(next_fiber(*thread.warp));
}

void run_turn(Warp& warp) {
  warp.descending = schedule.random() % 2 == 0;
  host.switch_to(next_fiber(warp));
  if (!schedule.failure.empty()) throw Fault(schedule.failure);
  warp.has_turn = false;
  warp.runnable = std::exchange(warp.paused, 0);
  if (warp.runnable != 0) give_turn(warp, warp.pause_ticks);
}

void start_thread(Block& block, int index) {
  Thread& thread = block.threads[index];
  Warp& warp = block.warps[index / warp_threads];
  thread.warp = &warp;
  thread.block = &block;
  thread.index = index;
  thread.lane = index % warp_threads;
  thread.wait = {};
  thread.copies.clear();
  thread.copies_landed = 0;
  thread.wgmma_fenced = false;
  thread.wgmma_started = 0;
  thread.wgmma_groups.clear();
  thread.fiber.reset(run_thread);
  if (thread.lane == 0) {
    warp.threads = &thread;
    warp.index = index / warp_threads;
  }
  warp.lanes |= 1U << thread.lane;
  wake(thread);
}

void start_next_block(Block& block) {
  const Grid& grid = schedule.grid;
  if (schedule.blocks_started == grid.blocks) return;
  block.index = (schedule.first_block + schedule.blocks_started++) % grid.blocks;
  block.thread_count = grid.threads;
  block.live_threads = grid.threads;
  block.queued_events = 0;
  block.shared.reset(grid.shared_bytes);
  block.named_barriers = {};
  block.mbarriers.clear();
  block.at_pair_sync.clear();
  block.warps.assign((grid.threads + warp_threads - 1) / warp_threads, Warp{});
  for (int index = 0; index < grid.threads; ++index) start_thread(block, index);
}

void run_event(const Event& event) {
  Block& block = *event.block;
  schedule.tick = event.tick;
  blockIdx.x = block.index;
  try {
    if (event.warp != nullptr) {
      run_turn(*event.warp);
    } else {
      event.land();
    }
    if (--block.queued_events == 0 && block.live_threads == 0) {
      block.shared.check_margin();
      Block* peer = block.peer;
      if (peer == nullptr) {
        start_next_block(block);
      } else if (peer->queued_events == 0 && peer->live_threads == 0) {
        start_next_block(block);
        start_next_block(*peer);
      }
    }
  } catch (const Fault& error) {
    fault("block ", block.index, ": ", error.what());
  }
}

unsigned resident_blocks(const Grid& grid) {
  constexpr unsigned sm_threads = 2048;
  constexpr unsigned most_per_sm = 4;  // More would only cost memory, here and below.
  constexpr unsigned most_sms = 3;
  const unsigned by_memory =
      (card.cta_shared_bytes + reserved_shared_bytes) / (grid.shared_bytes + reserved_shared_bytes);
  const unsigned per_sm = std::min({by_memory, sm_threads / grid.threads, most_per_sm});
  return std::min(grid.blocks, std::min<unsigned>(card.sm_count, most_sms) * per_sm) &
         (grid.clustered ? ~1U : ~0U);
}

/// Puts this launch aside while other ranks make theirs.
void pause_launch() {
  Schedule own = std::move(schedule);
  LaunchState state = launch_state;
  own.grid.run_other_ranks(std::exchange(state.pause, Pause::none));
  schedule = std::move(own);
  launch_state = state;
  gridDim.x = schedule.grid.blocks;
  blockDim.x = schedule.grid.threads;
}

}  // namespace

void release_blocks() { spare_blocks.clear(); }

void run_grid(const Grid& grid) {
  schedule = {};
  schedule.grid = grid;
  schedule.random.seed(grid.seed);
  // Either the loads or the wgmma are the slower, so that pipelines run both empty and full.
  schedule.copy_ticks = uint64_t{1024} << schedule.random() % 2 * 4;
  schedule.wgmma_ticks = uint64_t{1024} << schedule.random() % 2 * 4;
  schedule.first_block = schedule.random() % grid.blocks & (grid.clustered ? ~1U : ~0U);
  launch_state = {.elected_lane = static_cast<int>(schedule.random() % warp_threads)};
  gridDim.x = grid.blocks;
  blockDim.x = grid.threads;

  Residents blocks(resident_blocks(grid));
  int place = 0;
  for (auto block = blocks.begin(); block != blocks.end(); ++block, ++place) {
    block->peer = grid.clustered ? &*std::next(block, place % 2 == 0 ? 1 : -1) : nullptr;
    start_next_block(*block);
  }

  while (!schedule.events.empty()) {
    std::pop_heap(schedule.events.begin(), schedule.events.end(), later);
    const Event event = std::move(schedule.events.back());
    schedule.events.pop_back();
    run_event(event);
    if (launch_state.pause != Pause::none && is_rank()) pause_launch();
  }
  for (const Block& block : blocks) {
    if (block.live_threads > 0) fault(describe_deadlock(block));
  }
}

void suspend(Wait reason) {
  current->wait = reason;
  yield();
}

void wake(Thread& thread) {
  Warp& warp = *thread.warp;
  warp.runnable |= 1U << thread.lane;
  if (!warp.has_turn) give_turn(warp, turn_delay());
}

void step_aside() { pause_for(turn_delay()); }

void pause_for_wgmma() { pause_for(latency(schedule.wgmma_ticks)); }

void pause_for_poll() { pause_for(latency(std::max(schedule.copy_ticks, schedule.wgmma_ticks))); }

void after_copy(std::function<void()> land) {
  enqueue(latency(schedule.copy_ticks), *current->block, nullptr, std::move(land));
}

bool gather_lanes(const char* name) {
  Warp& warp = *current->warp;
  if (warp.gathered != 0 && name != warp.collective && std::strcmp(name, warp.collective) != 0) {
    fault("this lane calls ", name, " while others of its warp wait in ", warp.collective);
  }
  warp.collective = name;
  warp.gathered |= 1U << current->lane;
  if (warp.gathered != warp.lanes) {
    suspend({Wait::lanes});
    return false;
  }
  warp.gathered = 0;
  warp.leader = current;
  return true;
}

void release_lanes() {
  Warp& warp = *current->warp;
  warp.runnable = warp.lanes & ~(1U << current->lane);
}

}  // namespace turnout::emulation
