// The decode kernel: a whole layer for up to eight tokens, in one launch. In order: routing, the
// two GEMMs, and the combine. The shared expert is one more route of every token.
//
// Every CTA routes all tokens itself, so nothing lies between the logits and its first weight load.
// Weights then stream without a pause, each expert's once: the down panels load while the up GEMM's
// rows are still on their way through L2.
#pragma once

#include <type_traits>

#include "cuda/activations/activate.cuh"
#include "cuda/common/device.cuh"
#include "cuda/decode/pipeline.cuh"
#include "cuda/decode/rows.cuh"
#include "cuda/decode/scheduler.cuh"
#include "cuda/formats/passthrough.cuh"
#include "cuda/routing/route.cuh"

namespace turnout::cuda {

/// A whole warp, with a token's experts. The loader has yet to list the jobs, and meanwhile memory
/// can fetch the start of each up panel.
TURNOUT_DEVICE void prefetch_panels(const DecodeParams& params, int experts) {
  const DecodeGemm& up = params.gemms[0];
  const int panels = (params.slots - (params.route.has_shared ? 1 : 0)) * up.layout.panels;
#pragma unroll 1
  for (auto index = static_cast<int>(gridDim.x - 1 - blockIdx.x); index < panels;
       index += static_cast<int>(gridDim.x)) {
    const int expert = ptx::shuffle(experts, up.by_panels.into(index));
    if (expert >= 0 && ptx::elect_one()) {
      ptx::prefetch_bytes(up.weights.routed + up.layout.block_at(expert, up.panel_of(index), 0),
                          params.prefetched_bytes);
    }
  }
}

/// A whole warp, with an id for each of the token's slots.
TURNOUT_DEVICE void publish_ids(const DecodeParams& params, DecodeStorage& storage, int token,
                                int slot, int64_t id) {
  const int expert = slot < params.slots ? local_expert(params, id) : -1;
  if (slot < params.slots) storage.ids[token * params.slots + slot] = expert;
  if (params.tokens > 1) {
    const bool is_first = (ptx::match(expert) & ((1U << slot) - 1)) == 0;
    if (expert >= 0 && is_first) {
      reinterpret_cast<uint8_t*>(slots_by_expert(params, storage) + expert)[token] =
          static_cast<uint8_t>(slot);
    }
  }

  ptx::mbarrier_arrive(ptx::shared_address(&storage.routed));
  if (ptx::has_tma() && params.prefetched_bytes > 0) prefetch_panels(params, expert);
}

/// The math warp of `token`. Route weights follow the ids, before the math warps' next barrier.
TURNOUT_DEVICE void find_routes(const DecodeParams& params, DecodeStorage& storage, int token,
                                int slot) {
  const bool has_slot = slot < params.slots;
  float weight = 0.0F;
  if (params.route.logits.present()) {
    const tile::SharedAddress keys = ptx::shared_address(&storage) + params.shared.keys.at(token);
    Router router(params.route, ptx::shared_pointer<uint32_t>(keys), token);
    const Router<>::Choice choice = router.choose();
    const bool is_shared = slot == params.route.top_k;
    publish_ids(params, storage, token, slot, is_shared ? params.route.experts : choice.experts[0]);
    weight = router.weigh(choice).low;
    if (is_shared) weight = router.shared_weight();
  } else {
    if (has_slot) weight = params.weights.real(token, slot);
    publish_ids(params, storage, token, slot, has_slot ? params.ids.integer(token, slot) : -1);
  }
  if (has_slot) storage.weights[token * params.slots + slot] = weight;
}

/// One warp, while the previous kernel runs. Touches the parameters, tensor maps and what routing
/// reads, whose cache misses would otherwise delay the first weight load.
template <class Policy>
TURNOUT_DEVICE void warm_caches(const DecodeParams& params, int lane) {
  constexpr int line_words = 16;
  constexpr int gemm_words = sizeof(DecodeGemm) / 4;
  const int words =
      offsetof(DecodeParams, gemms) / 4 + gemm_words * (params.has_shared_gemms() ? 4 : 2);
  uint32_t word = reinterpret_cast<const uint32_t*>(&params)[min(lane * line_words, words - 1)];
  ptx::shuffle(word, 0);
  if (Policy::is_strided && ptx::has_tma()) {
    ptx::prefetch_tensor_map(&params.weight_maps[0]);
    if (params.gemms[0].groups.has_halves) ptx::prefetch_tensor_map(&params.weight_maps[1]);
    ptx::prefetch_tensor_map(&params.weight_maps[2]);
  }
  if (!params.route.logits.present()) return;
  prefetch_bias(params.route);
  if (!params.follows_router) prefetch_logits(params.route, blockIdx.x % params.tokens);
}

/// One warp of each CTA. Memory would idle during the routing, but the shared expert is known.
TURNOUT_DEVICE void prefetch_shared_expert(const DecodeParams& params, int lane) {
  if (ptx::has_tma() && lane != 0) return;
#pragma unroll 1
  for (int i = 0; i < 2; ++i) {
    const DecodeGemm& gemm = params.gemms[params.has_shared_gemms() ? i + 2 : i];
    const uint8_t* weights = params.has_shared_gemms() ? gemm.weights.routed : gemm.weights.shared;
    const auto lines = static_cast<unsigned>(min(gemm.layout.expert_bytes, int64_t{4} << 20) / 128);
    const unsigned first = lines * blockIdx.x / gridDim.x;
    const unsigned end = lines * (blockIdx.x + 1) / gridDim.x;
    if (ptx::has_tma()) {
      if (end > first) ptx::prefetch_bytes(weights + first * 128, (end - first) * 128);
    } else {
#pragma unroll 1
      for (unsigned line = first + lane; line < end; line += tile::warp_threads)
        ptx::prefetch_line(weights + line * 128);
    }
  }
}

template <class Policy>
using RowAccumulator = Accumulator<
    std::conditional_t<Policy::promote_steps == 0, typename Policy::Element::Sum, float>,
    max_decode_tokens>;

/// A `Math` adds `Count` blocks of a panel, times the rows, to the accumulators. This one serves
/// the formats that dequantize to 16 bits. A kernel family brings its own for the others.
template <class Policy>
struct MmaSyncMath {
  using Block = typename Policy::Block;
  static constexpr int steps = Policy::slabs * slab_steps;

  template <int Count>
  static TURNOUT_DEVICE void add(RowAccumulator<Policy>& accumulators, const Block (&blocks)[2],
                                 const SharedRows<Policy>& rows, int first_block) {
#pragma unroll
    for (int step = 0; step < Count * steps; step += 2) {
      StepPair<typename Policy::Element, max_decode_tokens> pair;
      pair.read(blocks[step / steps], step % steps, rows.part(first_block * steps + step));
      pair.add_to(accumulators);
    }
  }
};

/// A warpgroup's GEMM of one panel and the rows, with its epilogue. It takes the same steps as the
/// family's GEMM, so a token has the same bits whichever kernel serves it.
template <class Policy, class Math>
class PanelGemm {
 public:
  /// `index` counts panels through all jobs.
  TURNOUT_DEVICE PanelGemm(const DecodeParams& params, DecodeStorage& storage, int warp, int gemm,
                           int index)
      : params_(params),
        gemm_(params.gemms[gemm]),
        storage_(storage),
        rows_(params, storage, warp),
        thread_(fresh_thread_index() % tile::warpgroup_threads),
        job_(gemm_.job_of(index)),
        panel_(gemm_.panel_of(index)) {
    if (!gemm_.has_biases) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowOrigin origin = row_origin(first_row() + half * 8, gemm_.gated);
      const Matrix& bias = origin.is_gate ? gemm_.gate_bias : gemm_.bias;
      if (origin.channel < gemm_.channels) {
        bias_[half] = bias.bits(storage.job_experts[job_], origin.channel);
      }
    }
  }

  TURNOUT_DEVICE void multiply(WeightReader& reader) {
    constexpr int count = Policy::chunk_blocks;
    const int blocks = gemm_.layout.blocks;
    int block = 0;
#pragma unroll 1
    for (; block + count <= blocks; block += count) multiply_chunk<count>(reader, block);
    if constexpr (count > 1) {
#pragma unroll 1
      for (; block < blocks; block += count) multiply_chunk<1>(reader, block);
    }
    if constexpr (Policy::is_transposed) {
      if (gemm_.layout.gate != GatePlace::alternating) return;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        pair_alternating_rows(accumulators_.value[i], accumulators_.value[i + 2],
                              thread_ % tile::warp_threads);
      }
    }
  }

  /// A thread has two rows of two tokens. Those without a route in this job are dropped.
  TURNOUT_DEVICE void store() {
    ptx::pin(thread_);  // Or what follows from it is worked out before the main loop.
    const Slots slots = storage_.job_slots[job_];
    const tile::FloatPair row_scales = rows_.row_scales(gemm_.is_down);
    float biases[2] = {};
    if (gemm_.has_biases) {
      biases[0] = widen_bits(bias_[0], (gemm_.gated ? gemm_.gate_bias : gemm_.bias).dtype);
      biases[1] = widen_bits(bias_[1], gemm_.bias.dtype);
    }
    int routes[2];
    float weights[2];
    float values[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = thread_ % 4 * 2 + i;
      routes[i] = slots.of(token) == Slots::none ? -1 : token * params_.slots + slots.of(token);
      weights[i] = storage_.weights[max(routes[i], 0)];
      if (gemm_.first_job == shared_job && !gemm_.is_down) routes[i] = min(routes[i], token);
      const float row_scale = i == 0 ? row_scales.low : row_scales.high;
      const float scale = gemm_.weight_first ? row_scale * weights[i] : row_scale;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto sum = static_cast<float>(accumulators_.value[half * 2 + i]);
        values[half * 2 + i] =
            fmaf(sum * factor_[half], scale * Policy::fixed_factor, biases[half]);
      }
    }
    if (gemm_.is_swiglu) {
      activate_gated(values, Activation{});
    } else if (gemm_.gated) {
      activate_gated(values, gemm_.activation);
    } else if (!gemm_.is_down) {
      apply_function<1>(values, gemm_.activation);
    } else if (gemm_.weight_last) {
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] *= weights[i % 2];
    }
    const int channel = row_origin(first_row(), gemm_.gated).channel;
    store_channel(routes, channel, values[0], values[1]);
    if (!gemm_.gated) store_channel(routes, channel + 8, values[2], values[3]);
  }

 private:
  using Block = typename Policy::Block;

  /// Of this thread's two.
  TURNOUT_DEVICE int first_row() const { return panel_ * panel_rows + pair_row(thread_ / 4, 0); }

  template <int Count>
  TURNOUT_DEVICE void multiply_chunk(WeightReader& reader, int first_block) {
    const tile::SharedAddress stage = reader.wait_for_chunk();
    if (Policy::has_factors && first_block == 0 && gemm_.layout.factor_offset != 0) {
      const auto* factors = ptx::shared_pointer<const float>(stage + params_.shared.factor_offset);
      factor_[0] = factors[pair_row(thread_ / 4, 0)];
      factor_[1] = factors[pair_row(thread_ / 4, 0) + 8];
    }
    const int last_offset = (Count - 1) * gemm_.layout.block.bytes;
    const Block blocks[2] = {Block(stage, gemm_.groups, thread_),
                             Block(stage + last_offset, gemm_.groups, thread_)};
    Math::template add<Count>(accumulators_, blocks, rows_, first_block);
    reader.release_chunk();
  }

  /// Writes whole words, and zeros up to the end of a piece, because readers poll all of those. So
  /// the threads of two neighbouring channels swap values, and each writes both for one token.
  TURNOUT_DEVICE void store_channel(const int (&routes)[2], int channel, float first,
                                    float second) const {
    const Matrix& out = gemm_.out;
    if (channel >= gemm_.channels) first = second = 0.0F;
    const bool is_odd = channel % 2 != 0;
    const float other = ptx::shuffle(is_odd ? first : second, thread_ ^ 4);
    const float low = is_odd ? other : first;
    const float high = is_odd ? second : other;
    const int route = is_odd ? routes[1] : routes[0];
    if (route < 0 || channel >= round_up(gemm_.channels, piece_columns)) return;
    auto* words = static_cast<uint32_t*>(out.data);
    const int index = route * static_cast<int>(out.row_stride) + (channel & ~1);
    if (has_wide_inner<Policy> && out.dtype == DType::float32) {
      ptx::store_relaxed(words + index, min(__float_as_uint(low), unwritten - 1));
      ptx::store_relaxed(words + index + 1, min(__float_as_uint(high), unwritten - 1));
    } else {
      ptx::store_relaxed(words + index / 2, out.dtype == DType::bfloat16
                                                ? ptx::narrow_pair<tile::bf16>(low, high)
                                                : ptx::narrow_pair<tile::f16>(low, high));
    }
  }

  const DecodeParams& params_;
  const DecodeGemm& gemm_;
  const DecodeStorage& storage_;
  SharedRows<Policy> rows_;
  int thread_;
  int job_;
  int panel_;
  float factor_[2] = {1.0F, 1.0F};
  uint32_t bias_[2] = {};
  RowAccumulator<Policy> accumulators_ = {};
};

template <class Policy>
inline constexpr bool has_companion = has_mma_sync<Policy>&& Policy::slabs == 2;

/// The second format of a kernel: that of a 16-bit shared expert, unless the first names another.
template <class Policy>
struct CompanionOf : Passthrough<typename Policy::Element, false> {
  static constexpr int chunk_blocks = 1;
};

template <class Policy>
requires(!tile::same_type<typename Policy::Companion, void>) struct CompanionOf<Policy>
    : Policy::Companion {
  static constexpr int chunk_blocks = 1;
};

template <class Policy, class Math>
TURNOUT_DEVICE void multiply_shares(const DecodeParams& params, DecodeStorage& storage, int warp) {
  const int warpgroup = warp / 4;
  WeightReader reader(params, storage, warpgroup);
  ShareQueue queue(storage);
#pragma unroll 1
  for (;;) {
    Share share = queue.take();
    if (share.gemm < 0) return;
    const DecodeGemm& gemm = params.gemms[share.gemm];
    int staged_job = -1;
#pragma unroll 1
    while (share.first < share.end) {
      const int size = round_size(gemm, share);
      reader.begin_round(size, gemm.chunks);
      const int job = gemm.job_of(share.first);
      if (gemm.stages_by_job && job != staged_job) {
        SharedRows<Policy>(params, storage, warp).stage_job(share.gemm, staged_job = job);
      }
      if (warpgroup < size) {
        const int index = share.first + warpgroup * share.step;
        const auto run = [&](auto panel) TURNOUT_INLINED {
          panel.multiply(reader);
          if (!share.is_tentative ||
              wait_for_grid_barrier(storage) == static_cast<int>(gridDim.x)) {
            panel.store();
          }
        };
        using Other = CompanionOf<Policy>;
        if (!has_companion<Policy> || !gemm.is_companion) {
          run(PanelGemm<Policy, Math>(params, storage, warp, share.gemm, index));
        } else if constexpr (has_companion<Policy>) {
          run(PanelGemm<Other, MmaSyncMath<Other>>(params, storage, warp, share.gemm, index));
        }
      }
      share.first += size * share.step;
    }
  }
}

/// One thread, for two channels of one token. `live` has a bit for each slot that is not skipped.
TURNOUT_DEVICE void combine_pair(const DecodeParams& params, uint32_t live, int token,
                                 int channel) {
  constexpr int batch = 11;  // Ten routes and the shared expert take one access's latency.
  const Matrix& rows = params.gemms[1].out;
  const bool is_bf16 = rows.dtype == DType::bfloat16;
  const bool has_second = channel + 1 < params.gemms[1].channels;
  tile::FloatPair addend = {};
  if (params.addend.present()) {
    addend = {params.addend.real(token, channel),
              params.addend.real(token, channel + (has_second ? 1 : 0))};
  }
  const int stride = static_cast<int>(rows.row_stride / 2);
  const uint32_t* from =
      static_cast<const uint32_t*>(rows.data) + token * params.slots * stride + channel / 2;
  tile::FloatPair sum = {};
#pragma unroll 1
  for (; live != 0; live >>= batch, from += batch * stride) {
    uint32_t pairs[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) pairs[i] = (live >> i & 1) != 0 ? unwritten : 0;
    for (bool waits = true; waits;) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (pairs[i] == unwritten) pairs[i] = ptx::load_relaxed(from + i * stride);
      }
      waits = false;
#pragma unroll
      for (const uint32_t pair : pairs) waits |= pair == unwritten;
      if (waits) ptx::poll_again();
    }
#pragma unroll
    for (const uint32_t pair : pairs) {
      const tile::FloatPair wide =
          is_bf16 ? ptx::widen_pair<tile::bf16>(pair) : ptx::widen_pair<tile::f16>(pair);
      sum = {sum.low + wide.low, sum.high + wide.high};
    }
  }
  sum = {sum.low + addend.low, sum.high + addend.high};
  const uint32_t pair = is_bf16 ? ptx::narrow_pair<tile::bf16>(sum.low, sum.high)
                                : ptx::narrow_pair<tile::f16>(sum.low, sum.high);
  params.out.at<uint16_t>(token, channel) = static_cast<uint16_t>(pair);
  if (has_second) params.out.at<uint16_t>(token, channel + 1) = static_cast<uint16_t>(pair >> 16);
}

/// The math warps of the resident CTAs sum the routes as combine.cu does, while other CTAs still
/// write them. The last warps get the first work, because they had the fewest panels.
TURNOUT_DEVICE void combine_share(const DecodeParams& params, const DecodeStorage& storage,
                                  int warp, int lane) {
  const int size = wait_for_grid_barrier(storage);
  const int rank = storage.resident_rank;
  if (size == 0) return;
  const int runs = ceil_div(params.gemms[1].channels, 2 * tile::warp_threads);
#pragma unroll 1
  for (int run = (decode_math_warps - 1 - warp) * size + rank; run < params.tokens * runs;
       run += size * decode_math_warps) {
    const int token = params.gemms[1].by_panels.into(run);
    const int channel = ((run - token * runs) * tile::warp_threads + lane) * 2;
    const uint32_t live =
        ptx::ballot(lane < params.slots && storage.ids[token * params.slots + lane] >= 0);
    if (channel < params.gemms[1].channels) combine_pair(params, live, token, channel);
  }
}

/// On Hopper it leaves half of an SM's registers to the kernel before it.
template <class Policy, class Math>
__global__ void __launch_bounds__(decode_threads(Policy::has_wgmma), Policy::has_wgmma ? 2 : 1)
    decode(const __grid_constant__ DecodeParams params) {
  if (!has_tensor_cores<typename Policy::Element>()) return;
  auto& storage = *reinterpret_cast<DecodeStorage*>(ptx::shared_memory());
  const int thread = static_cast<int>(threadIdx.x);
  const int lane = thread % tile::warp_threads;
  const int warp = ptx::shuffle(thread / tile::warp_threads, 0);
  constexpr int loader_warp = decode_math_warps;
  const int loaders = decode_loaders(ptx::has_tma());
  if (warp < decode_warpgroups)
    ptx::mbarrier_init(ptx::shared_address(&storage.full[warp][lane]), loaders * fill_arrivals());
  if (warp == loader_warp) {
    ptx::mbarrier_init(ptx::shared_address(&storage.empty[lane]), tile::warpgroup_threads);
    if (lane < queued_shares) {
      ptx::mbarrier_init(ptx::shared_address(&storage.share_full[lane]), tile::warp_threads);
      ptx::mbarrier_init(ptx::shared_address(&storage.share_empty[lane]),
                         decode_math_threads + (loaders - 1) * tile::warp_threads);
    }
    if (lane == 0) {
      ptx::mbarrier_init(ptx::shared_address(&storage.routed), params.tokens * tile::warp_threads);
      ptx::mbarrier_init(ptx::shared_address(&storage.barrier_passed), 1);
    }
  }
#pragma unroll 1
  for (int expert = thread; params.tokens > 1 && expert < params.experts;
       expert += decode_threads(ptx::has_tma())) {
    slots_by_expert(params, storage)[expert] = {~uint64_t{0}};
  }
  ptx::fence_proxy_async();
  ptx::block_sync();
  if (warp == loader_warp) warm_caches<Policy>(params, lane);
  if (!params.follows_router) follow_previous_kernel();

  if (loaders > 1 && warp == loader_warp + 2) {
    if (params.follows_router) follow_previous_kernel();
    ShareQueue queue(storage);
    WeightLoader<Policy> loader(params, storage, 1);
    for (Share share = queue.take(); share.gemm >= 0; share = queue.take()) loader.load(share);
    return finish_filling();
  }
  if (warp > loader_warp) {
    join_grid_barrier(params, storage, lane);
    if (params.follows_router) follow_previous_kernel();
    return;
  }
  if (warp == loader_warp) {
    if (params.follows_router) follow_previous_kernel();
    if (params.route.has_shared) prefetch_shared_expert(params, lane);
    ptx::warp_sync();
    ShareScheduler scheduler(params, storage, list_jobs(params, storage, lane));
    ShareQueue queue(storage);
    WeightLoader<Policy> loader(params, storage, 0);
    do {
      const Share share = scheduler.share();
      queue.put(share);
      loader.load(share);
    } while (scheduler.advance());
    queue.put({-1, false, 0, 0, 0});
    return finish_filling();
  }
  const SharedRows<Policy> rows(params, storage, warp);
  if (warp >= params.first_staging_warp && !params.gemms[0].stages_by_job) rows.stage_tokens();
  if (params.follows_router) follow_previous_kernel();
  if (warp < params.tokens) find_routes(params, storage, warp, lane);
  rows.finish();
  multiply_shares<Policy, Math>(params, storage, warp);
  combine_share(params, storage, warp, fresh_thread_index() % tile::warp_threads);
}

}  // namespace turnout::cuda
