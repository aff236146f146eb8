// What a block does, and in which order. The loader and the math warps each walk through it.
//
// The work is cut into one share for each block of the grid. A share is some of one route's panels,
// in both products. No block waits for a row before it has finished all its part of the up product.
#pragma once

#include "cuda/decode/params.h"
#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/ptx/warp.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

/// Panels `first_panel`, `first_panel + panel_step`, ... of one product for one route.
struct Job {
  int product;
  int route;
  int expert;
  int first_panel;
  int panel_step;
};

/// Every call is a whole warp's.
class Agenda {
 public:
  /// Waits for the ids.
  TURNOUT_DEVICE Agenda(DecodeStorage& storage, int lane)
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
    // The products count from opposite ends, so that their odd panels go to different blocks.
    return {product_, route, ptx::shuffle(storage_.ids[route], 0),
            static_cast<int>(product_ == 0 ? part : parts - 1 - part), static_cast<int>(parts)};
  }

  TURNOUT_DEVICE void wait_for_muster() const {
    ptx::mbarrier_wait(ptx::shared_address(&storage_.mustered), 0);
  }

  /// A block begins its own share of the up product before the muster ends. If any block leaves,
  /// that work is dropped and those that stay share it out anew, so each word is written once.
  TURNOUT_DEVICE bool job_counts() const {
    wait_for_muster();
    return began_ || crew_size() == static_cast<int>(gridDim.x);
  }

  TURNOUT_DEVICE bool advance() {
    const bool counted = job_counts();
    const int size = crew_size();
    if (size == 0) return false;
    share_ = counted ? share_ + size : crew_rank();
    began_ = true;
    if (share_ < static_cast<int>(gridDim.x)) return true;
    share_ = crew_rank();
    return ++product_ < 2;
  }

  // After the muster. The size is 0 in a block that leaves.
  TURNOUT_DEVICE int crew_rank() const { return ptx::shuffle(storage_.crew_rank, 0); }
  TURNOUT_DEVICE int crew_size() const { return ptx::shuffle(storage_.crew_size, 0); }

 private:
  static TURNOUT_DEVICE uint32_t wait_for_routes(const DecodeStorage& storage, int lane) {
    ptx::mbarrier_wait(ptx::shared_address(&storage.routed), 0);
    return ptx::ballot(storage.ids[lane] >= 0);
  }

  DecodeStorage& storage_;
  int lane_;
  uint32_t live_routes_;
  int share_;
  int product_ = 0;
  bool began_ = false;
};

}  // namespace turnout::cuda
