// The stages through which the GEMM's operands flow.
#pragma once

#include "cuda/common/device.cuh"
#include "cuda/sm80/params.h"

namespace turnout::cuda::sm80 {

/// A warp's place in the pipeline. Each stage has two barriers:
///
/// - full, an mbarrier: the copies of each loader thread arrive; math warps wait before they read.
/// - empty, a named barrier: math warps arrive once they have read the stage; loaders wait before
///   they refill it. Before Hopper, an mbarrier would take an atomic for every thread that arrives,
///   and keep those that wait spinning.
class Pipeline {
 public:
  TURNOUT_DEVICE Pipeline(const GemmParams& params, tile::SharedAddress base)
      : params_(params), base_(base) {}

  /// One thread for each stage, before a barrier of the CTA.
  TURNOUT_DEVICE void initialize(int stage) const {
    ptx::mbarrier_init(full(stage), loader_threads);
  }

  /// A loader warp. `copy(stage)` starts its copies.
  template <class Copy>
  TURNOUT_DEVICE void fill(const Copy& copy) {
    ptx::bar_sync_unaligned(first_stage_barrier + stage_, params_.threads);
    copy(base_ + stage_ * params_.shared.stage_bytes);
    ptx::cp_async_arrive(full(stage_));
    advance();
  }

  /// A loader warp, at its end. It outlives its copies, and leaves no arrival behind.
  TURNOUT_DEVICE void drain() {
    ptx::cp_async_wait_all();
#pragma unroll 1
    for (int left = params_.shared.stages; left > 0; --left, advance())
      ptx::bar_sync_unaligned(first_stage_barrier + stage_, params_.threads);
  }

  /// A math warp, at its start.
  TURNOUT_DEVICE void release_all() const {
#pragma unroll 1
    for (int stage = 0; stage < params_.shared.stages; ++stage)
      ptx::bar_arrive(first_stage_barrier + stage, params_.threads);
  }

  /// A math warp. `read(stage)` multiplies each of the next `blocks`, which is at least one.
  template <class Read>
  TURNOUT_DEVICE void empty(int blocks, const Read& read) {
    // A stage is released at the start of the next turn. Were that at the end of its own, ptxas
    // would move every promotion behind it, and spill the partial sums.
    int held = 0;
#pragma unroll 1
    do {
      ptx::pin(held);  // Or the first turn is compiled apart.
      if (held != 0) ptx::bar_arrive(held, params_.threads);
      ptx::mbarrier_wait(full(stage_), parity_);
      const tile::SharedAddress stage = base_ + stage_ * params_.shared.stage_bytes;
      held = first_stage_barrier + stage_;
      advance();
      read(stage);
    } while (--blocks > 0);
    ptx::bar_arrive(held, params_.threads);
  }

 private:
  TURNOUT_DEVICE tile::SharedAddress full(int stage) const {
    return base_ + params_.shared.barriers.at(stage);
  }

  TURNOUT_DEVICE void advance() {
    if (++stage_ < params_.shared.stages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  const GemmParams& params_;
  tile::SharedAddress base_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace turnout::cuda::sm80
