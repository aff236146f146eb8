// Exchanges within a warp. All 32 lanes make each call together.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

inline constexpr uint32_t all_lanes = 0xFFFFFFFFU;

/// Orders the lanes' memory accesses.
TURNOUT_DEVICE void warp_sync() { __syncwarp(); }

/// The `value` of lane `source` modulo 32. T has four bytes.
template <class T>
TURNOUT_DEVICE T shuffle(T value, int source) {
  return __shfl_sync(all_lanes, value, source);
}

/// A bit for each lane whose `vote` is true.
TURNOUT_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(all_lanes, vote); }

/// A bit for each lane that has this lane's `value`.
TURNOUT_DEVICE uint32_t match(int value) { return __match_any_sync(all_lanes, value); }

TURNOUT_DEVICE uint32_t warp_max(uint32_t value) { return __reduce_max_sync(all_lanes, value); }

TURNOUT_DEVICE uint32_t warp_min(uint32_t value) { return __reduce_min_sync(all_lanes, value); }

/// True in exactly one lane. Unlike a test of the lane index, it lets the compiler keep the
/// operands of what follows in uniform registers.
TURNOUT_DEVICE bool elect_one() {
#if __CUDA_ARCH__ >= 900
  uint32_t elected = 0;
  asm volatile(
      "{\n"
      ".reg .pred chosen;\n"
      "elect.sync _|chosen, 0xFFFFFFFF;\n"
      "selp.u32 %0, 1, 0, chosen;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
#else
  __syncwarp();
  return threadIdx.x % warp_threads == 0;
#endif
}

/// A whole warpgroup. Hands registers back to the block's pool.
template <int Registers>
TURNOUT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// A whole warpgroup. Waits until the pool has enough registers, and takes them.
template <int Registers>
TURNOUT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace turnout::tile::ptx
