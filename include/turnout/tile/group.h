// The threads that act together. A block is whole warpgroups, along x only.
#pragma once

#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/ptx/warp.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

namespace block {

TURNOUT_DEVICE void sync() { ptx::block_sync(); }

}  // namespace block

namespace warpgroup {

/// Which of the block's warpgroups this is. The shuffle tells the compiler that the warp agrees, so
/// what follows from it stays in uniform registers.
TURNOUT_DEVICE int index() {
  return ptx::shuffle(static_cast<int>(threadIdx.x / warpgroup_threads), 0);
}

/// This thread's place in its warpgroup.
TURNOUT_DEVICE int thread_index() { return static_cast<int>(threadIdx.x % warpgroup_threads); }

/// Takes the named barrier `1 + index()`.
TURNOUT_DEVICE void sync() {
  ptx::bar_sync(static_cast<int>(1 + threadIdx.x / warpgroup_threads), warpgroup_threads);
}

/// Moves registers from a block's loaders to its math warpgroups. The kernel must have
/// `__launch_bounds__(threads, 1)`, and each role must be one branch of one `if`.
template <int Registers>
TURNOUT_DEVICE void shrink_registers() {
  static_assert(Registers >= 24 && Registers <= 256 && Registers % 8 == 0,
                "a thread's registers are a multiple of 8, from 24 to 256");
  ptx::shrink_registers<Registers>();
}

template <int Registers>
TURNOUT_DEVICE void grow_registers() {
  static_assert(Registers >= 24 && Registers <= 256 && Registers % 8 == 0,
                "a thread's registers are a multiple of 8, from 24 to 256");
  ptx::grow_registers<Registers>();
}

}  // namespace warpgroup
}  // namespace turnout::tile
