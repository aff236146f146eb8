// Keeps two math warpgroups out of each other's epilogue. Near a tile's end the second waits, and
// the first finishes at twice its pace. Each then has the tensor cores while the other stores.
#pragma once

#include "cuda/gemm/params.h"
#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/warp.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

/// The first warpgroup's warps arrive on the barrier as they reach their last block, and the second
/// waits for that `lag` blocks before the end.
class Stagger {
 public:
  TURNOUT_DEVICE Stagger(const GemmParams& params, tile::SharedAddress base, int warpgroup)
      : barrier_(base + params.shared.handover),
        leads_(warpgroup == 0),
        block_(params.lag == 0 ? -1 : params.weights.layout.blocks - (leads_ ? 1 : params.lag)) {}

  /// One thread, before a block-wide barrier.
  TURNOUT_DEVICE void initialize() const { ptx::mbarrier_init(barrier_, 4); }

  /// Each math warp, before each block of each tile.
  TURNOUT_DEVICE void before(int block) {
    if (block != block_) return;
    if (leads_) {
      ptx::mbarrier_arrive(barrier_, ptx::elect_one());
    } else {
      ptx::mbarrier_wait(barrier_, parity_);
    }
    parity_ ^= 1;
  }

 private:
  tile::SharedAddress barrier_;
  bool leads_;
  int block_;
  uint32_t parity_ = 0;
};

}  // namespace turnout::cuda
