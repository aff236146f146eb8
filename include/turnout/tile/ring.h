// A ring of stages in shared memory, which loaders fill and math warps drain.
#pragma once

#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

/// One role's position in the ring. Each stage has two barriers:
///
/// - full: loaders arrive and copies count their bytes; math warps wait before they read.
/// - empty: each math warp arrives once it has read the stage; loaders wait before they refill it.
class Ring {
 public:
  static constexpr int barrier_bytes_per_stage = 16;

  TURNOUT_DEVICE Ring(SharedAddress barriers, SharedAddress data, int stages, int stage_bytes)
      : barriers_(barriers), data_(data), stages_(stages), stage_bytes_(stage_bytes) {}

  /// One thread for each stage, before a block-wide barrier.
  TURNOUT_DEVICE void initialize(int stage, int loader_arrivals, int math_warps) const {
    const SharedAddress pair = barriers_ + stage * barrier_bytes_per_stage;
    ptx::mbarrier_init(pair, loader_arrivals);
    ptx::mbarrier_init(pair + 8, math_warps);
    ptx::fence_proxy_async();
  }

  TURNOUT_DEVICE SharedAddress stage() const { return data_ + index_ * stage_bytes_; }
  TURNOUT_DEVICE SharedAddress full() const { return barriers_ + index_ * barrier_bytes_per_stage; }
  TURNOUT_DEVICE SharedAddress empty() const { return full() + 8; }

  TURNOUT_DEVICE void wait_until_full() const { ptx::mbarrier_wait(full(), parity_); }
  TURNOUT_DEVICE void wait_until_empty() const { ptx::mbarrier_wait(empty(), parity_ ^ 1); }

  TURNOUT_DEVICE void advance() {
    if (++index_ == stages_) {
      index_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  SharedAddress barriers_;
  SharedAddress data_;
  int stages_;
  int stage_bytes_;
  int index_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace turnout::tile
