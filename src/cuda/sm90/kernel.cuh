// Hopper's GEMM: persistent, warp-specialized, grouped or dense, for every format.
//
// It swaps A and B. Weights take wgmma's 64-row side, the only one that may come from registers,
// and tokens take the N side, whose width moves in steps of 8. A tile goes from scheduler.cuh
// through loaders.cuh and mainloop.cuh to gemm/epilogue.cuh, or for one schedule through
// unswapped.cuh.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/sm90/loaders.cuh"
#include "cuda/sm90/mainloop.cuh"
#include "cuda/sm90/params.h"
#include "cuda/sm90/unswapped.cuh"

namespace turnout::cuda::sm90 {

template <class Policy, class Schedule>
TURNOUT_DEVICE void multiply_tiles(const GemmParams& params, tile::SharedAddress base, int warp) {
  const int warpgroup = warp / 4;
  const int thread = static_cast<int>(threadIdx.x % tile::warpgroup_threads);
  const WeightLayout& layout = params.weights.layout;
  Stages<Policy, Schedule> stages(params, base);
  Mainloop<Policy, Schedule> mainloop(params, base, stages, warpgroup, thread);
  // Zero them all: if the columns that a narrow tile skips are undefined, ptxas serializes wgmma.
  typename Mainloop<Policy, Schedule>::Accumulators accumulators = {};
  TileScheduler scheduler(params, base);
  for (Tile tile; scheduler.take(tile, true);) {
    Epilogue<Policy, Schedule> epilogue(params, base, tile, warpgroup, thread);
    const LaneChannel channel = epilogue.start();
    const int first_panel = (tile.channel_tile * params.warpgroups + warpgroup) * Schedule::panels;
    if (Schedule::panels > 1 && first_panel >= layout.panels) {
      mainloop.skip(accumulators);
    } else {
      run_mainloop<Schedule>(mainloop, accumulators, tile.rows);
    }
    epilogue.run(accumulators, channel);
    // Without this sync, ptxas assumes that the loop diverges and stops using uniform registers.
    ptx::warp_sync();
  }
}

template <class Policy>
TURNOUT_DEVICE void multiply_unswapped_tiles(const GemmParams& params, tile::SharedAddress base,
                                             int warp) {
  const WeightLayout& layout = params.weights.layout;
  Stages<Policy, Unswapped> stages(params, base);
  UnswappedMainloop<Policy> mainloop(params, base, stages, warp);
  TileScheduler scheduler(params, base);
  for (Tile tile; scheduler.take(tile, true);) {
    const int panels = layout.panels - tile.channel_tile * Unswapped::tile_panels;
    UnswappedEpilogue<Policy> epilogue(params, base, tile, warp);
    typename UnswappedMainloop<Policy>::Accumulators accumulators = {};
    if (tile.rows <= warp / 4 * 64) {
      stages.skip_tile();
    } else {
      mainloop.run(accumulators, tile.first_row, panels);
    }
    epilogue.run(accumulators);
    ptx::warp_sync();
  }
}

template <class Policy, class Schedule>
__global__ void __launch_bounds__(max_threads<Schedule>, 1)
    gemm(const __grid_constant__ GemmParams params) {
  const tile::SharedAddress base = ptx::shared_address(ptx::shared_memory());
  const PipelineState pipeline(base + params.shared.barriers, params.shared.stages);
  const int thread = static_cast<int>(threadIdx.x);
  // The shuffle tells the compiler that the warp agrees, so descriptors stay in uniform registers.
  const int warp = ptx::shuffle(thread / tile::warp_threads, 0);
  const int loader_warp = warp - params.warpgroups * 4;
  const bool clustered = may_cluster<Policy, Schedule> && params.tiles.table.clustered;
  if (thread < params.shared.stages) {
    pipeline.initialize(thread, loader_arrivals<Policy, Schedule>(params),
                        params.warpgroups * (clustered ? 8 : 4));
  }
  if (warp == 1 && thread % 32 < queued_tiles) {
    const int token_warps = threads_copy_tokens<Policy>(params) ? Schedule::token_warps : 1;
    TileScheduler(params, base).initialize(thread % 32, params.warpgroups * 4 + token_warps);
  }
  if (loader_warp == 1 && params.tokens.gather == nullptr) {
    ptx::prefetch_tensor_map(&params.token_map);
  }
  if (Policy::is_strided && loader_warp == 0) {
    ptx::prefetch_tensor_map(&params.weight_maps[0]);
    if (params.weights.groups.has_halves) ptx::prefetch_tensor_map(&params.weight_maps[1]);
  }
  clustered ? ptx::cluster_sync() : ptx::block_sync();

  if (loader_warp < 0) {
    if constexpr (Schedule::moves_registers) ptx::grow_registers<232>();
    if (params.awaited_writers == 0) follow_previous_kernel();
    if constexpr (tile::same_type<Schedule, Unswapped>) {
      multiply_unswapped_tiles<Policy>(params, base, warp);
    } else {
      multiply_tiles<Policy, Schedule>(params, base, warp);
    }
  } else {
    if constexpr (Schedule::moves_registers) ptx::shrink_registers<40>();
    if (loader_warp == 0 ? !params.load_weights_early : params.awaited_writers == 0)
      follow_previous_kernel();
    if (loader_warp == 0) {
      if (ptx::elect_one()) load_weights<Policy, Schedule>(params, base, pipeline, clustered);
    } else {
      load_tokens<Policy, Schedule>(params, base, pipeline, loader_warp - 1,
                                    thread % tile::warp_threads);
    }
  }
}

}  // namespace turnout::cuda::sm90
