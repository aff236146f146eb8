// A math warp's end of the ring.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/gemm/schedule.h"
#include "cuda/gemm/stagger.cuh"
#include "turnout/tile/ptx/cluster.h"
#include "turnout/tile/ring.h"

namespace turnout::cuda {

template <class Policy, class Schedule>
class Stages : public tile::Ring {
 public:
  TURNOUT_DEVICE Stages(const GemmParams& params, tile::SharedAddress base, int warpgroup)
      : tile::Ring(base + params.shared.barriers, params.shared.stages),
        params_(params),
        stagger_(params, base, warpgroup) {}

  TURNOUT_DEVICE void wait_for_block(int block) {
    if constexpr (may_stagger<Policy, Schedule>) stagger_.before(block);
    wait_until_full();
  }

  /// In a pair, either block's loader fills the stage of both.
  TURNOUT_DEVICE void release_previous(bool holds_one = true) const {
    tile::Ring::release_previous(holds_one);
    if constexpr (may_pair<Policy, Schedule>) {
      const int back = stage() == 0 ? 1 - params_.shared.stages : 1;
      const tile::SharedAddress empty = full() - back * tile::ring_bytes_per_stage + 8;
      const bool arrives = ptx::elect_one();
      ptx::arrive_at_peer(empty, arrives && holds_one && params_.tiles.table.paired);
    }
  }

  /// For a warpgroup whose part of the tile lies outside the matrix.
  TURNOUT_DEVICE void skip_tile() {
#pragma unroll 1
    for (int block = 0; block < params_.weights.layout.blocks; ++block) {
      wait_for_block(block);
      advance();
      release_previous();
    }
  }

 private:
  const GemmParams& params_;
  Stagger stagger_;
};

}  // namespace turnout::cuda
