// The GEMM on mma.sync and cp.async: persistent, warp-specialized, grouped or dense, for every
// format.
//
// As on Hopper, weights take the tensor cores' 16-row side and tokens the other, so both families
// have one layout of weights and one epilogue. No barrier holds the math warps together, so that
// one dequantizes while another multiplies.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/sm80/loaders.cuh"
#include "cuda/sm80/multiply.cuh"

namespace turnout::cuda::sm80 {

/// The tokens of one stage, for `add_block`.
template <int Slabs, bool ByStep>
class StageTokens {
 public:
  TURNOUT_DEVICE StageTokens(const SharedLayout& shared, tile::SharedAddress stage, int lane)
      : shared_(shared),
        own_(stage + (ByStep ? token_offset<Slabs>((lane & 7) + (lane >> 4) * 8, (lane & 8) * 2)
                             : token_offset<Slabs>(lane & 7, (lane >> 3) * 16))),
        own_scales_(stage + (lane & 3) * 8) {}

  TURNOUT_DEVICE tile::Quad read(int group, int step, uint32_t zero) const {
    return ptx::ldmatrix(((own_ ^ step % slab_steps * step_bytes) | zero) +
                         token_offset<Slabs>(group * 8, step / slab_steps * tile::slab_bytes));
  }

  TURNOUT_DEVICE tile::FloatPair scales(int group, int run) const {
    return *ptx::shared_pointer<const tile::FloatPair>(own_scales_ + shared_.scales.at(run) +
                                                       group * 32);
  }

 private:
  const SharedLayout& shared_;
  tile::SharedAddress own_;
  tile::SharedAddress own_scales_;
};

/// A math warp's walk along K, at the narrowest width that holds `rows`.
template <class Policy, class Schedule, int Width = Schedule::min_width>
TURNOUT_DEVICE void run_mainloop(Sums<Policy, Schedule::max_width>* sums, const GemmParams& params,
                                 Pipeline& pipeline, int rows) {
  if constexpr (Width < Schedule::max_width) {
    constexpr int wider = Width + Schedule::min_width;
    if (rows > Width) return run_mainloop<Policy, Schedule, wider>(sums, params, pipeline, rows);
  }
  using Block = typename Policy::Block;
  using Tokens = StageTokens<Policy::slabs, reads_by_step<Policy, Width>>;
  const SharedLayout& shared = params.shared;
  const int thread = fresh_thread_index();
  const int first_panel = thread / tile::warpgroup_threads * Schedule::panels;
  pipeline.empty(params.weights.layout.blocks, [&](tile::SharedAddress stage) TURNOUT_INLINED {
    const auto block_of = [&](int panel) TURNOUT_INLINED {
      return Block(stage + shared.weights.at(first_panel + panel), params.weights.groups,
                   thread % tile::warpgroup_threads);
    };
    const Block blocks[2] = {block_of(0), block_of(Schedule::panels - 1)};
    add_block<Policy, Width, Schedule::panels>(
        sums, blocks, Tokens(shared, stage, thread % tile::warp_threads), params.zero);
  });
}

template <class Policy, class Schedule>
TURNOUT_DEVICE void multiply_tiles(const GemmParams& params, tile::SharedAddress base,
                                   Pipeline& pipeline) {
  TileQueue queue(base + params.shared.queue);
  // Made anew for each use, so that it takes no registers through the main loop.
  const auto epilogue = [&]() TURNOUT_INLINED {
    const int thread = fresh_thread_index();
    return Epilogue<Policy, Schedule>(params, base, queue.front(), thread / tile::warpgroup_threads,
                                      thread % tile::warpgroup_threads);
  };
  pipeline.release_all();
  for (int rows = 0; (rows = queue.wait().rows) != 0; queue.pop()) {
    const LaneChannel channel = epilogue().start();
    Sums<Policy, Schedule::max_width> sums[Schedule::panels] = {};
    run_mainloop<Policy, Schedule>(sums, params, pipeline, rows);
    epilogue().run(sums, channel);
    // Without this sync, ptxas assumes that the loop diverges and stops using uniform registers.
    ptx::warp_sync();
  }
}

template <class Policy, class Schedule>
__global__ void __launch_bounds__(Schedule::max_warpgroups* tile::warpgroup_threads +
                                      loader_threads,
                                  1) gemm(const __grid_constant__ GemmParams params) {
  if (!has_tensor_cores<typename Policy::Element>()) return;
  const tile::SharedAddress base = ptx::shared_address(ptx::shared_memory());
  Pipeline pipeline(params, base);
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % tile::warp_threads;
  // The shuffle tells the compiler that the warp agrees.
  const int warp = ptx::shuffle(thread / tile::warp_threads, 0);
  const int math_warps = params.warpgroups * 4;
  if (thread < params.shared.stages) pipeline.initialize(thread);
  if (warp == 1 && lane < queued_tiles)
    TileQueue(base + params.shared.queue).initialize(lane, math_warps + weight_warps + token_warps);
  ptx::block_sync();
  follow_previous_kernel();
  const int loader_warp = warp - math_warps;
  if (loader_warp < 0) return multiply_tiles<Policy, Schedule>(params, base, pipeline);
  if (loader_warp < weight_warps) {
    load_weights<Policy, Schedule>(params, base, pipeline, loader_warp, lane);
  } else {
    load_tokens<Policy, Schedule>(params, base, pipeline,
                                  (loader_warp - weight_warps) * tile::warp_threads + lane);
  }
  pipeline.drain();
}

}  // namespace turnout::cuda::sm80
