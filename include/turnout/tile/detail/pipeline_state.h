// The barriers of a pipeline in shared memory, whose stages loaders fill and math warps drain.
#pragma once

#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/warp.h"
#include "turnout/tile/types.h"

namespace turnout::tile::detail {

/// A loader's or a math warp's position in the pipeline. Each stage has two barriers:
///
/// - full: loaders arrive and copies count their bytes; math warps wait before they read.
/// - empty: math threads arrive once they have read the stage; loaders wait before they refill it.
///   One arrival for each warp is no faster, and racecheck reports the other lanes' reads.
class PipelineState {
 public:
  TURNOUT_DEVICE PipelineState(SharedAddress barriers, int stages)
      : barriers_(barriers), stages_(stages) {}

  /// One thread for each stage, before a block-wide barrier.
  TURNOUT_DEVICE void initialize(int stage, int loader_arrivals, int math_warps) const {
    ptx::mbarrier_init(full(stage), loader_arrivals);
    ptx::mbarrier_init(empty(stage), math_warps * warp_threads);
    ptx::fence_proxy_async();
  }

  TURNOUT_DEVICE int stage() const { return stage_; }
  TURNOUT_DEVICE SharedAddress full() const { return full(stage_); }

  /// Does not wait. If true, it stands in for `wait_until_full`.
  TURNOUT_DEVICE bool is_full() const { return ptx::mbarrier_test(full(stage_), parity_); }
  TURNOUT_DEVICE void wait_until_full() const { ptx::mbarrier_wait(full(stage_), parity_); }
  TURNOUT_DEVICE void wait_until_empty() const { ptx::mbarrier_wait(empty(stage_), parity_ ^ 1); }

  TURNOUT_DEVICE void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  /// A whole math warp, once it is done with the stage before the current one.
  TURNOUT_DEVICE void release_previous(bool holds_one = true) const {
    ptx::mbarrier_arrive(empty((stage_ == 0 ? stages_ : stage_) - 1), holds_one);
  }

 private:
  TURNOUT_DEVICE SharedAddress full(int stage) const {
    return barriers_ + stage * stage_barrier_bytes;
  }
  TURNOUT_DEVICE SharedAddress empty(int stage) const { return full(stage) + 8; }

  SharedAddress barriers_;
  int stages_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace turnout::tile::detail
