// Which CTAs of the decode kernel work together, and what each of them does.
#pragma once

#include "cuda/common/device.cuh"
#include "cuda/decode/params.h"

namespace turnout::cuda {

/// A grid barrier that a CTA can opt out of. It settles which CTAs are resident together, because
/// only those may wait for each other. A CTA that waits too long opts out and exits, which makes
/// room for the rest. None can opt out once all have arrived, so the last one always stays, and all
/// that stay agree on their number. On a GPU with room for the whole grid, all stay.
///
/// Its state is one word of the workspace: a mark, the CTAs that opted out, and those that arrived.
/// A workspace may hold anything, so a word without the mark counts as empty, and no launch leaves
/// the mark behind. Its 44 bits are no value that Turnout writes, in any type.
class GridBarrier {
 public:
  TURNOUT_DEVICE explicit GridBarrier(uint64_t* word) : word_(word) {}

  TURNOUT_DEVICE void arrive() const {
    for (uint64_t expected = 0;;) {
      const uint64_t held = ptx::compare_and_swap(word_, expected, mark << 2 * count_bits);
      if (held == expected || held >> 2 * count_bits == mark) break;
      expected = held;
    }
    ptx::add_release(word_, 1);
  }

  /// How many CTAs stay, or 0 if this one opts out.
  TURNOUT_DEVICE int wait_for_all() {
    for (int polls = 0;; ++polls) {
      held_ = ptx::load_acquire(word_);
      if ((held_ & count_mask) == gridDim.x) break;
      if (polls < max_polls) {
        ptx::poll_again();
      } else if (ptx::compare_and_swap(word_, held_, held_ + (1 << count_bits)) == held_) {
        return 0;
      }
    }
    return static_cast<int>(gridDim.x - (held_ >> count_bits & count_mask));
  }

  /// Removes the mark. Called by the last CTA to pass the barrier.
  TURNOUT_DEVICE void reset() const { ptx::compare_and_swap(word_, held_, 0); }

 private:
  static constexpr uint64_t mark = 0xFFB580FFD38;
  static constexpr int count_bits = 10;
  static constexpr uint64_t count_mask = (1 << count_bits) - 1;
  static constexpr int max_polls = 48;  // About 30 microseconds.
  static_assert(max_decode_ctas <= count_mask);

  uint64_t* word_;
  uint64_t held_ = 0;
};

/// One warp. Each CTA first marks its part of the exchanged rows as unwritten, so passing the
/// barrier also means that the rows may be written and polled.
TURNOUT_DEVICE void join_grid_barrier(const DecodeParams& params, DecodeStorage& storage,
                                      int lane) {
  const int step = static_cast<int>(gridDim.x) * tile::warp_threads;
  for (int quad = static_cast<int>(blockIdx.x) * tile::warp_threads + lane;
       quad < params.exchanged_quads; quad += step) {
    params.exchanged[quad] = {unwritten, unwritten, unwritten, unwritten};
  }
  ptx::warp_sync();
  if (lane != 0) return;
  GridBarrier grid_barrier(params.grid_barrier);
  grid_barrier.arrive();
  const int size = grid_barrier.wait_for_all();
  const auto announce = [&](int rank) TURNOUT_INLINED {
    storage.resident_rank = rank;
    storage.resident_ctas = size;
    ptx::mbarrier_arrive(ptx::shared_address(&storage.barrier_passed));
  };
  if (size == 0) return announce(0);
  const bool all_stay = size == static_cast<int>(gridDim.x);
  if (all_stay) announce(static_cast<int>(blockIdx.x));
  // The counter starts at `unwritten`, which is -1.
  const int rank = atomicAdd(reinterpret_cast<int*>(params.exchanged), 1) + 1;
  if (!all_stay) announce(rank);
  if (rank == size - 1) grid_barrier.reset();
}

/// Panels `first_panel`, `first_panel + panel_step`, ... of one GEMM for one route.
struct Job {
  int gemm;
  int route;
  int expert;
  int first_panel;
  int panel_step;
};

/// Lists a CTA's jobs in order. The loader and each math warp walk their own copy, as whole warps.
///
/// The work is cut into one share for each CTA of the grid. A share is some of one route's panels,
/// in both GEMMs. A CTA finishes all its shares of the up GEMM before it waits for any row, so CTAs
/// cannot wait for each other in a cycle.
class JobScheduler {
 public:
  /// Waits for the ids.
  TURNOUT_DEVICE JobScheduler(DecodeStorage& storage, int lane)
      : storage_(storage),
        lane_(lane),
        live_routes_(wait_for_routes(storage, lane)),
        share_(static_cast<int>(blockIdx.x)) {}

  /// A bit for each route that is not skipped.
  TURNOUT_DEVICE uint32_t live_routes() const { return live_routes_; }

  TURNOUT_DEVICE Job job() const {
    const unsigned routes = __popc(live_routes_);
    const unsigned part = share_ / routes;
    const unsigned index = share_ - part * routes;
    const unsigned parts = (gridDim.x - 1 - index) / routes + 1;
    const unsigned routes_so_far = __popc(live_routes_ << (31 - lane_));
    const int route = __popc(ptx::ballot(routes_so_far <= index));
    // The two GEMMs count from opposite ends, so that their leftover panels go to different CTAs.
    return {gemm_, route, ptx::shuffle(storage_.ids[route], 0),
            static_cast<int>(gemm_ == 0 ? part : parts - 1 - part), static_cast<int>(parts)};
  }

  TURNOUT_DEVICE void wait_for_grid_barrier() const {
    ptx::mbarrier_wait(ptx::shared_address(&storage_.barrier_passed), 0);
  }

  /// A CTA begins its own share of the up GEMM before the grid barrier completes. If any CTA opts
  /// out, that work is dropped and the resident ones share it out anew, so each word is written
  /// once.
  TURNOUT_DEVICE bool job_counts() const {
    wait_for_grid_barrier();
    return began_ || resident_ctas() == static_cast<int>(gridDim.x);
  }

  TURNOUT_DEVICE bool advance() {
    const bool counted = job_counts();
    const int size = resident_ctas();
    if (size == 0) return false;
    share_ = counted ? share_ + size : resident_rank();
    began_ = true;
    if (share_ < static_cast<int>(gridDim.x)) return true;
    share_ = resident_rank();
    return ++gemm_ < 2;
  }

  // Valid after the grid barrier. The count is 0 in a CTA that opted out.
  TURNOUT_DEVICE int resident_rank() const { return ptx::shuffle(storage_.resident_rank, 0); }
  TURNOUT_DEVICE int resident_ctas() const { return ptx::shuffle(storage_.resident_ctas, 0); }

 private:
  static TURNOUT_DEVICE uint32_t wait_for_routes(const DecodeStorage& storage, int lane) {
    ptx::mbarrier_wait(ptx::shared_address(&storage.routed), 0);
    return ptx::ballot(storage.ids[lane] >= 0);
  }

  DecodeStorage& storage_;
  int lane_;
  uint32_t live_routes_;
  int share_;
  int gemm_ = 0;
  bool began_ = false;
};

}  // namespace turnout::cuda
