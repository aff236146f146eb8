// The one GEMM: persistent, warp-specialized, grouped or dense, for every format.
//
// It computes the transposed product. Weights take wgmma's 64-row side, the only one that may come
// from registers, and tokens take the side whose width moves in steps of 8.
#pragma once

#include "cuda/chain.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/loaders.cuh"
#include "cuda/gemm/mainloop.cuh"
#include "cuda/gemm/schedule.h"

namespace turnout::cuda {

template <class Policy, class Schedule>
TURNOUT_DEVICE void multiply_tiles(const GemmParams& params, tile::SharedAddress base,
                                   tile::Ring ring, int warpgroup) {
  const int thread = static_cast<int>(threadIdx.x % tile::warpgroup_threads);
  Mainloop<Policy, Schedule> mainloop(params, base, ring, warpgroup, thread);
  // Left undefined, the columns that a narrow tile skips make the compiler serialize wgmma.
  typename Mainloop<Policy, Schedule>::Totals totals = {};
  TileQueue queue(params, base);
  for (Tile tile; queue.take(tile);) {
    Epilogue<Policy, Schedule> epilogue(params, base, tile, warpgroup, thread);
    mainloop.run(totals, tile.rows);
    epilogue.run(totals);
  }
}

template <class Policy, class Schedule>
__global__ void __launch_bounds__(max_threads<Schedule>, 1)
    gemm(const __grid_constant__ GemmParams params) {
  const tile::SharedAddress base = ptx::shared_address(ptx::shared_memory());
  const tile::Ring ring(base + params.shared.barriers, params.shared.stages);
  const int thread = static_cast<int>(threadIdx.x);
  // The shuffle tells the compiler that the warp agrees, so descriptors stay in uniform registers.
  const int warp = ptx::shuffle(thread / tile::warp_threads, 0);
  const int loader_warp = warp - params.warpgroups * 4;
  if (thread < params.shared.stages) {
    ring.initialize(thread, loader_arrivals<Policy, Schedule>(params), params.warpgroups * 4);
  }
  if (warp == 1 && thread % 32 < queued_tiles) {
    const int token_warps = threads_copy_tokens<Policy>(params) ? Schedule::token_warps : 1;
    TileQueue(params, base).initialize(thread % 32, params.warpgroups * 4 + token_warps);
  }
  if (loader_warp == 1 && params.tokens.gather == nullptr) {
    ptx::prefetch_tensor_map(&params.token_map);
  }
  ptx::block_sync();

  if (loader_warp < 0) {
    if constexpr (Schedule::moves_registers) ptx::grow_registers<232>();
    follow_previous_kernel();
    multiply_tiles<Policy, Schedule>(params, base, ring, warp / 4);
  } else {
    if constexpr (Schedule::moves_registers) ptx::shrink_registers<40>();
    if (loader_warp != 0 || !params.weights.load_early) follow_previous_kernel();
    if (loader_warp == 0) {
      load_weights<Schedule>(params, base, ring);
    } else {
      load_tokens<Policy, Schedule>(params, base, ring, loader_warp - 1,
                                    thread % tile::warp_threads);
    }
  }
}

}  // namespace turnout::cuda
