// The threads, warps and blocks of a running launch.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <vector>

#include "machine/fiber.h"
#include "machine/shared_memory.h"
#include "turnout/tile/ptx/wgmma.h"

namespace turnout::emulation {

using tile::warp_threads;

inline constexpr int max_block_threads = 1024;

template <class T>
using PerLane = std::array<T, warp_threads>;

struct Block;
struct Warp;

/// Why a thread is not running, for the report of a deadlock.
struct Wait {
  enum Kind { nothing, lanes, named_barrier, mbarrier, cluster, ended };
  Kind kind = nothing;
  uint32_t index = 0;  ///< Of the barrier, in its block.
};

/// A `cp_async` that has not landed.
struct SmallCopy {
  SharedAddress to;
  const void* from;
  uint32_t bytes;
  uint32_t source_bytes;
};

struct Thread {
  Fiber fiber;
  Warp* warp = nullptr;
  Block* block = nullptr;
  int index = 0;
  int lane = 0;
  Wait wait;

  std::vector<SmallCopy> copies;
  uint64_t copies_landed = 0;

  bool wgmma_fenced = false;
  uint64_t wgmma_started = 0;
  std::vector<uint64_t> wgmma_groups;  ///< `wgmma_started` at each commit not yet waited for.
};

/// One warp's 16 rows of a wgmma.
struct PendingWgmma {
  /// What all lanes must agree on.
  struct Instruction {
    Element element;
    int width;
    bool a_in_registers;
    bool accumulate;
    uint64_t a;
    uint64_t b;
    bool operator==(const Instruction&) const = default;
  };

  Instruction instruction;
  SharedMemory::Moment start;
  PerLane<void*> sums;
  PerLane<const tile::Quad*> a;
  PerLane<tile::Quad> a_at_start;
};

/// Sets of lanes are bit masks.
struct Warp {
  Thread* threads = nullptr;
  int index = 0;
  uint32_t lanes = 0;

  uint32_t runnable = 0;
  uint32_t paused = 0;  ///< Runnable from the warp's next turn.
  uint64_t pause_ticks = 0;
  bool has_turn = false;  ///< Running, or in the queue.
  bool descending = false;

  const char* collective = nullptr;
  uint32_t gathered = 0;
  Thread* leader = nullptr;
  PerLane<uint32_t> operands = {};
  PerLane<uint32_t> second_operands = {};
  PerLane<uint32_t> results = {};
  PerLane<void*> targets = {};
  PerLane<tile::Quad> matrices = {};

  std::deque<PendingWgmma> wgmmas;
  uint64_t wgmmas_done = 0;
  int registers = 0;  ///< Per thread, once the kernel has set them.
};

struct NamedBarrier {
  int threads = 0;
  int arrived = 0;
  std::vector<Thread*> waiters;
};

struct Mbarrier {
  SharedAddress address = 0;
  int arrivals = 0;
  int missing_arrivals = 0;
  int64_t missing_bytes = 0;
  uint32_t phase = 0;
  std::vector<Thread*> waiters;
};

struct Block {
  SharedMemory shared;
  std::array<Thread, max_block_threads> threads;
  std::vector<Warp> warps;
  std::array<NamedBarrier, 16> named_barriers;
  std::vector<Mbarrier> mbarriers;
  Block* peer = nullptr;  ///< In a cluster of two.
  std::vector<Thread*> at_pair_sync;
  unsigned index = 0;
  int thread_count = 0;
  int live_threads = 0;
  int queued_events = 0;
};

}  // namespace turnout::emulation
