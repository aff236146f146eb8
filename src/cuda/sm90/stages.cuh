// A math warp's end of the ring.
#pragma once

#include "cuda/sm90/params.h"
#include "cuda/sm90/schedule.h"
#include "turnout/tile/detail/pipeline_state.h"
#include "turnout/tile/ptx/cluster.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

template <class Policy, class Schedule>
class Stages : public tile::Ring {
 public:
  TURNOUT_DEVICE Stages(const GemmParams& params, tile::SharedAddress base)
      : tile::Ring(base + params.shared.barriers, params.shared.stages), params_(params) {}

  TURNOUT_DEVICE void wait_for_stage() const {
    wait_until_full();
    // Gathered rows were written through the generic proxy, and wgmma reads through the other.
    if (params_.tokens.gather != nullptr) ptx::fence_proxy_async();
  }

  /// For ordinary loads from the next `Count` stages. A barrier takes about 40 cycles to answer, so
  /// all are asked at once.
  template <int Count>
  TURNOUT_DEVICE void wait_for_stages() const {
    if constexpr (Count > 1) {
      bool all_full = true;
      tile::Ring ahead = *this;
#pragma unroll
      for (int i = 0; i < Count; ++i, ahead.advance()) all_full &= ahead.is_full();
      if (all_full) return;
    }
    tile::Ring ahead = *this;
#pragma unroll
    for (int i = 0; i < Count; ++i, ahead.advance()) ahead.wait_until_full();
  }

  /// In a pair, either block's loader fills the stage of both.
  TURNOUT_DEVICE void release_previous(bool holds_one = true) const {
    tile::Ring::release_previous(holds_one);
    if constexpr (may_pair<Policy, Schedule>) {
      const int back = stage() == 0 ? 1 - params_.shared.stages : 1;
      const tile::SharedAddress empty = full() - back * tile::ring_bytes_per_stage + 8;
      ptx::arrive_at_peer(empty, holds_one && params_.tiles.table.paired);
    }
  }

  /// For a warpgroup whose part of the tile lies outside the matrix.
  TURNOUT_DEVICE void skip_tile() {
#pragma unroll 1
    for (int block = 0; block < params_.weights.layout.blocks; ++block) {
      wait_until_full();
      advance();
      release_previous();
    }
  }

 private:
  const GemmParams& params_;
};

}  // namespace turnout::cuda
