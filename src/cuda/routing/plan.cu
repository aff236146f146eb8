// A stable counting sort. Tokens are cut into chunks, one to a CTA, and a chunk's routes into
// runs, one to a warp. A route's row is the sum of: the rows of lower experts, its expert's rows in
// earlier chunks, those in earlier runs, and its rank within the run. A single chunk needs one
// launch; otherwise the first launch counts and the second places.
#include "cuda/routing/plan.h"

#include <algorithm>

#include "core/tuning.h"
#include "cuda/common/runtime.h"
#include "cuda/routing/route.cuh"
#include "cuda/routing/scan.cuh"
#include "cuda/routing/spare_cta.cuh"

namespace turnout::cuda {
namespace {

static_assert(scan_warps == convert_warps, "both kinds of CTA are in one launch");

/// Every CTA reads every chunk's counts, so more chunks than SMs would only add work.
constexpr int max_chunks = 128;

struct Params {
  PlanJob job = {};
  int32_t chunks = 0;
  int32_t chunk_tokens = 0;
  int32_t run_warps = 0;
  int32_t route_warps = 0;
  int32_t first_convert_cta = 0;
  int32_t kept_routes = 0;  ///< A single chunk keeps what it routes in shared memory.
};

/// A CTA's shared memory, in 4-byte words.
struct SharedPlan {
  int scratch = 0;
  int accumulators;
  int earlier;  ///< [expert], rows in earlier chunks.
  int ids;
  int weights;
  int counters;  ///< [run][expert]; before that, the routing warps' keys.
  int end;

  TURNOUT_HOST_DEVICE explicit SharedPlan(const Params& params)
      : accumulators(scan_scratch_count),
        earlier(accumulators + params.job.experts),
        ids(earlier + params.job.experts),
        weights(ids + params.kept_routes),
        counters(weights + params.kept_routes),
        end(counters + std::max(params.run_warps * params.job.experts,
                                params.route_warps * params.job.route.key_count())) {}
};

class Chunk {
 public:
  TURNOUT_DEVICE explicit Chunk(const Params& params)
      : params_(params),
        job_(params.job),
        at_(params),
        shared_(reinterpret_cast<int32_t*>(ptx::shared_memory())),
        ids_(job_.ids),
        weights_(job_.weights),
        id_offset_(job_.senders.id_offset()),
        thread_(static_cast<int>(threadIdx.x)),
        chunk_(static_cast<int>(blockIdx.x)),
        first_token_(chunk_ * params.chunk_tokens),
        end_token_(min(first_token_ + params.chunk_tokens, job_.tokens)) {
    if (params.kept_routes > 0) {
      ids_.data = shared_ + at_.ids;
      weights_.data = shared_ + at_.weights;
    }
    const int routes = (end_token_ - first_token_) * job_.top_k;
    const int run = round_up(ceil_div(routes, params.run_warps), 32);
    first_route_ = first_token_ * job_.top_k + min(warp() * run, routes);
    end_route_ = min(first_route_ + run, end_token_ * job_.top_k);
  }

  TURNOUT_DEVICE void route() const {
    if (warp() < params_.route_warps) {
      const int first_key = at_.counters + warp() * job_.route.key_count();
      for (int token = first_token_ + warp(); token < end_token_; token += params_.route_warps) {
        if (token + params_.route_warps < end_token_)
          prefetch_logits(job_.route, token + params_.route_warps);
        Router<8>(job_.route, reinterpret_cast<uint32_t*>(shared_ + first_key), token)
            .run(ids_, weights_, token);
      }
    }
    ptx::block_sync();
  }

  TURNOUT_DEVICE void count() const {
    if (warp() < params_.run_warps) {
      for (int expert = lane(); expert < job_.experts; expert += 32) counter(warp(), expert) = 0;
      ptx::warp_sync();
#pragma unroll 4
      for (int route = first_route_ + lane(); route < end_route_; route += 32) {
        const int expert = expert_of(route);
        if (expert >= 0) atomicAdd(&counter(warp(), expert), 1);
      }
    }
    ptx::block_sync();
  }

  TURNOUT_DEVICE void publish_counts() const {
    for (int expert = thread_; expert < job_.experts; expert += scan_threads) {
      job_.chunk_counts[chunk_ * job_.experts + expert] = chunk_rows(expert);
    }
  }

  /// Few experts would leave most threads idle, so each expert's chunks are split among several.
  TURNOUT_DEVICE void sum_chunks() const {
    const int experts = job_.experts;
    for (int i = thread_; i < 2 * experts; i += scan_threads) shared_[at_.accumulators + i] = 0;
    ptx::block_sync();
    const int slices = max(scan_threads / experts, 1);
    for (int item = thread_; item < slices * experts; item += scan_threads) {
      const int expert = item % experts;
      int total = 0;
      int earlier = 0;
#pragma unroll 16
      for (int chunk = item / experts; chunk < params_.chunks; chunk += slices) {
        const int rows = job_.chunk_counts[chunk * experts + expert];
        total += rows;
        earlier += chunk < chunk_ ? rows : 0;
      }
      atomicAdd(&shared_[at_.accumulators + expert], total);
      atomicAdd(&shared_[at_.earlier + expert], earlier);
    }
  }

  TURNOUT_DEVICE void place() const {
    const int packed_rows = start_counters();
    const PlanArrays& out = job_.out;
    if (thread_ == 0 && chunk_ == 0) *out.packed_rows = packed_rows;
    for (int first = first_route_; first < end_route_; first += 32) place_routes(first + lane());
    for (int row = max(packed_rows, first_token_ * job_.top_k) + thread_;
         row < end_token_ * job_.top_k; row += scan_threads) {
      write_row(row, -1, -1, -1);
    }
  }

 private:
  TURNOUT_DEVICE int warp() const { return static_cast<int>(threadIdx.x / 32); }
  TURNOUT_DEVICE int lane() const { return static_cast<int>(threadIdx.x % 32); }

  TURNOUT_DEVICE int32_t& counter(int run, int expert) const {
    return shared_[at_.counters + run * job_.experts + expert];
  }

  TURNOUT_DEVICE int chunk_rows(int expert) const {
    int rows = 0;
    for (int run = 0; run < params_.run_warps; ++run) rows += counter(run, expert);
    return rows;
  }

  /// -1 for a route that is skipped.
  TURNOUT_DEVICE int expert_of(int route) const {
    return local_expert(job_, ids_.integer(route / job_.top_k, route % job_.top_k) - id_offset_);
  }

  /// Turns each counter into the row of its run's first route to that expert.
  TURNOUT_DEVICE int start_counters() const {
    const bool alone = params_.chunks == 1;
    const PlanArrays& out = job_.out;
    return lay_out_experts(
        job_.experts, 0, chunk_ == 0 ? out.table : TileTable{}, shared_ + at_.scratch,
        [&](int expert) { return alone ? chunk_rows(expert) : shared_[at_.accumulators + expert]; },
        [&](int expert, int row, int rows) {
          if (chunk_ == 0 && out.counts != nullptr) out.counts[expert] = rows;
          if (chunk_ == 0 && out.offsets != nullptr) out.offsets[expert] = row;
          if (!alone) row += shared_[at_.earlier + expert];
          for (int run = 0; run < params_.run_warps; ++run) {
            const int run_rows = counter(run, expert);
            counter(run, expert) = row;
            row += run_rows;
          }
        });
  }

  /// A whole warp, with consecutive routes. Ranks come from the order of lanes, not from atomics.
  TURNOUT_DEVICE void place_routes(int route) const {
    const int expert = route < end_route_ ? expert_of(route) : -1;
    // These load before any store, which might alias them, could hold them up.
    const PlanArrays& out = job_.out;
    const bool weighs = expert >= 0 && out.packed_weight != nullptr;
    const uint32_t weight = weighs ? weights_.bits(route / job_.top_k, route % job_.top_k) : 0;
    const int64_t row_offset = expert >= 0 ? job_.senders.row_offset(route) : 0;
    const uint32_t peers = ptx::match(expert);
    const int rank = __popc(peers & ((1U << lane()) - 1));
    const int row = expert >= 0 ? counter(warp(), expert) + rank : -1;
    ptx::warp_sync();
    if (expert >= 0 && rank == 0) counter(warp(), expert) = row + __popc(peers);
    ptx::warp_sync();
    if (route < end_route_) out.inverse[route] = row;
    if (expert < 0) return;
    write_row(row, route / job_.top_k, expert, route);
    if (weighs) out.packed_weight[row] = widen_bits(weight, weights_.dtype);
    if (job_.senders.control != nullptr) job_.senders.row_offsets[row] = row_offset;
  }

  TURNOUT_DEVICE void write_row(int row, int token, int expert, int route) const {
    const PlanArrays& out = job_.out;
    out.packed_token[row] = token;
    if (out.packed_expert != nullptr) out.packed_expert[row] = expert;
    if (out.packed_slot != nullptr) out.packed_slot[row] = route;
  }

  const Params& params_;
  const PlanJob& job_;
  SharedPlan at_;
  int32_t* shared_;
  Matrix ids_;
  Matrix weights_;
  int64_t id_offset_;
  int thread_;
  int chunk_;
  int first_token_;
  int end_token_;
  int first_route_ = 0;  ///< This warp's run.
  int end_route_ = 0;
};

__global__ void __launch_bounds__(scan_threads, 2)
    begin_plan(const __grid_constant__ Params params) {
  if (blockIdx.x == 0 && threadIdx.x < tile::warp_threads) prefetch_bias(params.job.route);
  follow_previous_kernel();
  const int spare_cta = static_cast<int>(blockIdx.x) - params.chunks;
  if (spare_cta >= 0) return run_spare_cta(params.job, spare_cta);
  const Chunk chunk(params);
  if (params.job.route.logits.present()) chunk.route();
  chunk.count();
  if (params.chunks == 1) {
    chunk.place();
  } else {
    chunk.publish_counts();
  }
}

__global__ void __launch_bounds__(scan_threads, 2)
    finish_plan(const __grid_constant__ Params params) {
  follow_previous_kernel();
  const int spare_cta = static_cast<int>(blockIdx.x) - params.chunks;
  if (spare_cta >= 0) return run_spare_cta(params.job, spare_cta, params.first_convert_cta);
  const Chunk chunk(params);
  chunk.sum_chunks();
  chunk.count();
  chunk.place();
}

int chunk_tokens(const PlanJob& job) {
  // A second launch costs about as much as a second pass over the CTA's warps. Routing warps slow
  // each other down, so they are spread over more SMs, until reading all chunks' counts costs more.
  const bool has_many_counts = int64_t{job.tokens} * job.experts >= 1 << 18;
  const int pass = job.route.logits.present() ? scan_warps / (has_many_counts ? 1 : 2)
                                              : ceil_div(2 * scan_threads, std::max(job.top_k, 1));
  const int wanted = job.tokens <= 2 * pass ? 2 * pass : pass;
  const int forced = tuning().plan_chunk_tokens;
  return std::max(forced > 0 ? forced : wanted, ceil_div(job.tokens, max_chunks));
}

int warps_that_fit(const Params& params, int words_each, int wanted) {
  const int words = least_cta_shared_bytes / 4 - SharedPlan(params).counters;
  return std::clamp(std::min(wanted, words / words_each), 1, scan_warps);
}

}  // namespace

int64_t chunk_count_entries(int64_t routes, int64_t experts) {
  return std::min<int64_t>(routes, max_chunks) * experts;
}

void plan(const PlanJob& job, cudaStream_t stream) {
  Params params = {.job = job, .chunk_tokens = chunk_tokens(job)};
  if (job.route.logits.present() && params.chunk_tokens > 2 * scan_warps) {
    // A chunk's warps would take their tokens in turn, with too few warps to keep an SM busy.
    route(job.ids, job.weights, job.route, job.tokens, stream);
    params.job.route.logits = {};
    params.chunk_tokens = chunk_tokens(params.job);
  }
  if (job.top_k == 0) params.job.tokens = 0;
  params.chunks = std::max(ceil_div(params.job.tokens, params.chunk_tokens), 1);
  const int tokens = std::min(job.tokens, params.chunk_tokens);
  if (params.job.route.logits.present()) {
    params.kept_routes = params.chunks == 1 && tokens <= 2 * scan_warps ? tokens * job.top_k : 0;
    params.route_warps = warps_that_fit(params, job.route.key_count(), tokens);
  }
  params.run_warps = warps_that_fit(params, job.experts, ceil_div(tokens * job.top_k, 32));
  // Both launches are bound by latency, so each has time for part of a large conversion, and for
  // every second piece to prefetch.
  const int64_t convert_ctas = shape_conversion(params.job.convert);
  const int64_t later_ctas =
      params.chunks > 1 && convert_ctas > max_chunks ? convert_ctas * 2 / 5 : 0;
  params.first_convert_cta = static_cast<int32_t>(convert_ctas - later_ctas);
  Prefetch& prefetch = params.job.prefetch;
  if (params.chunks > 1) prefetch = {prefetch.data, 2 * prefetch.stride, prefetch.pieces / 2};
  LaunchShape shape = {.ctas = params.chunks + prefetch.ctas() + convert_ctas - later_ctas,
                       .threads = scan_threads,
                       .shared_bytes = SharedPlan(params).end * 4,
                       .pdl = true};
  launch(begin_plan, shape, params, stream);
  if (params.chunks == 1) return;
  prefetch.data += job.prefetch.stride;
  shape.ctas = params.chunks + prefetch.ctas() + later_ctas;
  launch(finish_plan, shape, params, stream);
}

}  // namespace turnout::cuda
