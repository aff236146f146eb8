// A whole layer for a few routes, in one launch.
//
// Every block routes all tokens itself, so nothing lies between the logits and its first weight
// load. Weights then stream without a pause: the down panels load while the up product's rows are
// still on their way through L2.
#pragma once

#include "cuda/common/pdl.cuh"
#include "cuda/decode/combine.cuh"
#include "cuda/decode/muster.cuh"
#include "cuda/decode/panel.cuh"
#include "cuda/routing/plan.cuh"
#include "cuda/routing/route.cuh"

namespace turnout::cuda {

/// The math warp of token `warp`. Route weights follow the ids, before the math warps' next
/// barrier.
TURNOUT_DEVICE void find_routes(const DecodeParams& params, DecodeStorage& storage, int warp,
                                int lane) {
  const int route = warp * params.top_k + lane;
  if (!params.route.logits.present()) {
    if (lane < params.top_k) {
      storage.weights[route] = params.weights.real(warp, lane);
      storage.ids[route] = local_expert(params, params.ids.integer(warp, lane));
    }
    return ptx::mbarrier_arrive(ptx::shared_address(&storage.routed));
  }
  const int key_bytes = params.route.key_count() * 4;
  Router router(params.route,
                ptx::shared_pointer<uint32_t>(ptx::shared_address(&storage) + params.shared.keys +
                                              warp * key_bytes),
                warp);
  const Router::Choice choice = router.choose();
  if (lane < params.top_k) storage.ids[route] = local_expert(params, choice.experts[0]);
  ptx::mbarrier_arrive(ptx::shared_address(&storage.routed));
  const float weight = router.weigh(choice).low;
  if (lane < params.top_k) storage.weights[route] = weight;
}

/// One warp, while the previous kernel runs. Each miss would later lie on the way to the first
/// load.
template <class Policy>
TURNOUT_DEVICE void warm_caches(const DecodeParams& params, int lane) {
  constexpr int line_words = 16;
  constexpr int words = offsetof(DecodeParams, weight_maps) / 4;
  static_assert(words <= tile::warp_threads * line_words);
  uint32_t word = reinterpret_cast<const uint32_t*>(&params)[min(lane * line_words, words - 1)];
  ptx::shuffle(word, 0);
  if constexpr (Policy::is_strided) {
    ptx::prefetch_tensor_map(&params.weight_maps[0]);
    if (params.products[0].groups.has_halves) ptx::prefetch_tensor_map(&params.weight_maps[1]);
    ptx::prefetch_tensor_map(&params.weight_maps[2]);
  }
  if (params.route.logits.present()) prefetch_logits(params.route, blockIdx.x % params.tokens);
}

template <class Policy>
TURNOUT_DEVICE void multiply_jobs(const DecodeParams& params, DecodeStorage& storage,
                                  Agenda& agenda, SharedRow<Policy>& row, int warpgroup) {
  WeightReader reader(params, storage, warpgroup);
  do {
    const Job job = agenda.job();
    const WeightLayout& layout = params.products[job.product].layout;
    if (job.first_panel >= layout.panels) continue;
    const float row_scale = row.fill(job);
#pragma unroll 1
    for (int first = job.first_panel; first < layout.panels;
         first += decode_warpgroups * job.panel_step) {
      const int size = round_size(job, first, layout.panels);
      reader.begin_round(size, ceil_div(layout.blocks, Policy::chunk_blocks));
      if (warpgroup >= size) break;
      PanelProduct<Policy> product(params, row, job, first + warpgroup * job.panel_step);
      product.multiply(reader);
      if (agenda.job_counts()) product.store(job, row_scale, storage.weights[job.route]);
    }
  } while (agenda.advance());
}

template <class Policy>
__global__ void __launch_bounds__(decode_threads, 2)
    decode(const __grid_constant__ DecodeParams params) {
  auto& storage = *reinterpret_cast<DecodeStorage*>(ptx::shared_memory());
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % tile::warp_threads;
  const int warp = ptx::shuffle(thread / tile::warp_threads, 0);
  constexpr int loader_warp = decode_warpgroups * 4;
  if (warp < decode_warpgroups)
    ptx::mbarrier_init(ptx::shared_address(&storage.full[warp][lane]), 1);
  if (warp == loader_warp) {
    ptx::mbarrier_init(ptx::shared_address(&storage.empty[lane]), tile::warpgroup_threads);
    if (lane == 0) {
      ptx::mbarrier_init(ptx::shared_address(&storage.routed), params.tokens * tile::warp_threads);
      ptx::mbarrier_init(ptx::shared_address(&storage.mustered), 1);
    }
    storage.ids[lane] = -1;
  }
  ptx::fence_proxy_async();
  ptx::block_sync();
  const int guess = static_cast<int>(blockIdx.x) % (params.tokens * params.top_k) / params.top_k;
  if (warp == loader_warp) warm_caches<Policy>(params, lane);
  follow_previous_kernel();

  if (warp > loader_warp) return muster(params, storage, lane);
  if (warp == loader_warp) {
    Agenda agenda(storage, lane);
    if (agenda.live_routes() == 0) return;
    WeightLoader<Policy> loader(params, storage);
    do {
      loader.load(agenda.job());
    } while (agenda.advance());
    return;
  }
  SharedRow<Policy> row(params, storage);
  row.request(guess);
  if (warp < params.tokens) find_routes(params, storage, warp, lane);
  Agenda agenda(storage, lane);
  if (agenda.live_routes() != 0) multiply_jobs(params, storage, agenda, row, warp / 4);
  ptx::cp_async_wait_all();  // A thread must outlive its copies.
  agenda.wait_for_muster();
  combine_share(params, agenda);
}

}  // namespace turnout::cuda
