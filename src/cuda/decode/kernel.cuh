// The decode kernel: a whole layer for a few routes, in one launch. In order: routing, the two
// GEMMs, and the combine.
//
// Every CTA routes all tokens itself, so nothing lies between the logits and its first weight load.
// Weights then stream without a pause: the down panels load while the up GEMM's rows are still on
// their way through L2.
#pragma once

#include <type_traits>

#include "cuda/activations/activate.cuh"
#include "cuda/common/device.cuh"
#include "cuda/decode/loaders.cuh"
#include "cuda/decode/scheduler.cuh"
#include "cuda/formats/dequantizer.cuh"
#include "cuda/routing/route.cuh"

namespace turnout::cuda {

/// Math warp `warp` routes that token. It publishes the ids first, so that weight loads can start.
/// The route weights are in place by the math warps' next barrier.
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

/// One warp, while the previous kernel runs. Touches the parameters, tensor maps and logits, whose
/// cache misses would otherwise delay the first weight load.
template <class Policy>
TURNOUT_DEVICE void warm_caches(const DecodeParams& params, int lane) {
  constexpr int line_words = 16;
  constexpr int words = offsetof(DecodeParams, weight_maps) / 4;
  static_assert(words <= tile::warp_threads * line_words);
  uint32_t word = reinterpret_cast<const uint32_t*>(&params)[min(lane * line_words, words - 1)];
  ptx::shuffle(word, 0);
  if constexpr (Policy::is_strided) {
    ptx::prefetch_tensor_map(&params.weight_maps[0]);
    if (params.gemms[0].groups.has_halves) ptx::prefetch_tensor_map(&params.weight_maps[1]);
    ptx::prefetch_tensor_map(&params.weight_maps[2]);
  }
  if (params.route.logits.present()) prefetch_logits(params.route, blockIdx.x % params.tokens);
}

inline constexpr int row_width = 8;  ///< The fewest columns that the tensor cores take.

template <class Policy>
using RowAccumulator = Accumulator<
    std::conditional_t<Policy::promote_steps == 0, typename Policy::Element::Sum, float>,
    row_width>;

/// A `Math` adds `Count` blocks of a panel, times the row, to the accumulators. This one serves the
/// formats that dequantize to 16 bits. A kernel family brings its own for the others.
template <class Policy>
struct MmaSyncMath {
  using Block = typename Policy::Block;
  static constexpr int steps = Policy::slabs * slab_steps;

  template <int Count>
  static TURNOUT_DEVICE void add(RowAccumulator<Policy>& accumulators, const Block (&blocks)[2],
                                 const SharedRow<Policy>& row, int first_block) {
#pragma unroll
    for (int step = 0; step < Count * steps; step += 2) {
      StepPair<typename Policy::Element, row_width> pair;
      pair.read(blocks[step / steps], step % steps, row.part(first_block * steps + step));
      pair.add_to(accumulators);
    }
  }
};

/// A warpgroup's GEMM of one panel and the row, with its epilogue. It takes the same steps as the
/// family's GEMM, so a token has the same bits whichever kernel serves it.
template <class Policy, class Math>
class PanelGemm {
 public:
  TURNOUT_DEVICE PanelGemm(const DecodeParams& params, const SharedRow<Policy>& row, const Job& job,
                           int panel)
      : params_(params),
        gemm_(params.gemms[job.gemm]),
        row_(row),
        thread_(static_cast<int>(threadIdx.x % tile::warpgroup_threads)),
        first_row_(panel * panel_rows + pair_row(thread_ / 4, 0)) {
    if (!gemm_.bias.present() && !gemm_.gate_bias.present()) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowOrigin origin = row_origin(first_row_ + half * 8, gemm_.gated);
      const Matrix& bias = origin.is_gate ? gemm_.gate_bias : gemm_.bias;
      if (bias.present() && origin.channel < gemm_.channels) {
        bias_[half] = bias.real(job.expert, origin.channel);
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
      if (gemm_.layout.gate == GatePlace::alternating) {
        pair_alternating_rows(accumulators_.value[0], accumulators_.value[2],
                              thread_ % tile::warp_threads);
      }
    }
  }

  TURNOUT_DEVICE void store(const Job& job, float row_scale, float route_weight) const {
    const float scale = gemm_.weight_first ? row_scale * route_weight : row_scale;
    float values[4] = {};  // The odd elements belong to an unused column.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto sum = static_cast<float>(accumulators_.value[half * 2]);
      values[half * 2] = fmaf(sum * factor_[half], scale, bias_[half]);
    }
    if (gemm_.gated) {
      activate_gated(values, params_.activation);
    } else if (job.gemm == 0) {
      apply_function<1>(values, params_.activation);
    } else if (gemm_.weight_last) {
      values[0] *= route_weight;
      values[2] *= route_weight;
    }
    const int channel = row_origin(first_row_, gemm_.gated).channel;
    store_channel(job.route, channel, values[0]);
    if (!gemm_.gated) store_channel(job.route, channel + 8, values[2]);
  }

 private:
  using Element = typename Policy::Element;
  using Block = typename Policy::Block;

  template <int Count>
  TURNOUT_DEVICE void multiply_chunk(WeightReader& reader, int first_block) {
    const tile::SharedAddress stage = reader.wait_for_chunk();
    if (Policy::has_factors && first_block == 0 && gemm_.layout.factor_offset != 0) {
      const auto* factors = ptx::shared_pointer<const float>(stage + params_.shared.factor_offset);
      factor_[0] = factors[first_row_ % panel_rows];
      factor_[1] = factors[first_row_ % panel_rows + 8];
    }
    const int last_offset = (Count - 1) * gemm_.layout.block.bytes;
    const Block blocks[2] = {Block(stage, gemm_.groups, thread_),
                             Block(stage + last_offset, gemm_.groups, thread_)};
    Math::template add<Count>(accumulators_, blocks, row_, first_block);
    reader.release_chunk();
  }

  /// Writes whole words, and zeros up to the end of a piece, because readers poll all of those.
  TURNOUT_DEVICE void store_channel(int route, int channel, float value) const {
    const Matrix& out = gemm_.out;
    if (channel >= gemm_.channels) value = 0.0F;
    const float next = ptx::shuffle(value, thread_ + 4);
    if (channel >= round_up(gemm_.channels, piece_columns)) return;
    auto* words = static_cast<uint32_t*>(out.data);
    const int index = route * static_cast<int>(out.row_stride) + channel;
    if (tile::same_type<Element, tile::f16> && out.dtype == DType::float32) {
      if (thread_ % 4 == 0) {
        ptx::store_relaxed(words + index, min(__float_as_uint(value), unwritten - 1));
      }
    } else if (thread_ % 8 == 0) {
      ptx::store_relaxed(words + index / 2, out.dtype == DType::bfloat16
                                                ? ptx::narrow_pair<tile::bf16>(value, next)
                                                : ptx::narrow_pair<tile::f16>(value, next));
    }
  }

  const DecodeParams& params_;
  const DecodeGemm& gemm_;
  const SharedRow<Policy>& row_;
  int thread_;
  int first_row_;  ///< Of this thread's two.
  float factor_[2] = {Policy::fixed_factor, Policy::fixed_factor};
  float bias_[2] = {};
  RowAccumulator<Policy> accumulators_ = {};
};

template <class Policy, class Math>
TURNOUT_DEVICE void multiply_jobs(const DecodeParams& params, DecodeStorage& storage,
                                  JobScheduler& scheduler, SharedRow<Policy>& row, int warpgroup) {
  WeightReader reader(params, storage, warpgroup);
  do {
    const Job job = scheduler.job();
    const WeightLayout& layout = params.gemms[job.gemm].layout;
    if (job.first_panel >= layout.panels) continue;
    const float row_scale = row.fill(job);
#pragma unroll 1
    for (int first = job.first_panel; first < layout.panels;
         first += decode_warpgroups * job.panel_step) {
      const int size = round_size(job, first, layout.panels);
      reader.begin_round(size, ceil_div(layout.blocks, Policy::chunk_blocks));
      if (warpgroup >= size) break;
      PanelGemm<Policy, Math> gemm(params, row, job, first + warpgroup * job.panel_step);
      gemm.multiply(reader);
      if (scheduler.job_counts()) gemm.store(job, row_scale, storage.weights[job.route]);
    }
  } while (scheduler.advance());
}

/// One thread, for two channels of one token.
TURNOUT_DEVICE void combine_pair(const DecodeParams& params, uint32_t live_routes, int token,
                                 int channel) {
  constexpr int batch = 8;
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
      static_cast<const uint32_t*>(rows.data) + token * params.top_k * stride + channel / 2;
  uint32_t live = live_routes >> token * params.top_k & ~0U >> (32 - params.top_k);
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
TURNOUT_DEVICE void combine_share(const DecodeParams& params, const JobScheduler& scheduler) {
  const int size = scheduler.resident_ctas();
  const int rank = scheduler.resident_rank();
  if (size == 0) return;
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = (decode_math_threads - 1 - thread) / tile::warp_threads;
  const int token_pairs = ceil_div(params.gemms[1].channels, 2);
#pragma unroll 1
  for (int pair = (warp * size + rank) * tile::warp_threads + thread % tile::warp_threads;
       pair < params.tokens * token_pairs; pair += size * decode_math_threads) {
    combine_pair(params, scheduler.live_routes(), pair / token_pairs, pair % token_pairs * 2);
  }
}

template <class Policy, class Math>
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
      ptx::mbarrier_init(ptx::shared_address(&storage.barrier_passed), 1);
    }
    storage.ids[lane] = -1;
  }
  ptx::fence_proxy_async();
  ptx::block_sync();
  const int guess = static_cast<int>(blockIdx.x) % (params.tokens * params.top_k) / params.top_k;
  if (warp == loader_warp) warm_caches<Policy>(params, lane);
  follow_previous_kernel();

  if (warp > loader_warp) return join_grid_barrier(params, storage, lane);
  if (warp == loader_warp) {
    JobScheduler scheduler(storage, lane);
    if (scheduler.live_routes() == 0) return;
    WeightLoader<Policy> loader(params, storage);
    do {
      loader.load(scheduler.job());
    } while (scheduler.advance());
    return;
  }
  SharedRow<Policy> row(params, storage);
  row.request(guess);
  if (warp < params.tokens) find_routes(params, storage, warp, lane);
  JobScheduler scheduler(storage, lane);
  if (scheduler.live_routes() != 0)
    multiply_jobs<Policy, Math>(params, storage, scheduler, row, warp / 4);
  ptx::cp_async_wait_all();  // A thread must outlive its copies.
  scheduler.wait_for_grid_barrier();
  combine_share(params, scheduler);
}

}  // namespace turnout::cuda
