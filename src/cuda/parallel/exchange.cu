// Nothing is double-buffered or cleared. A rank writes to a peer's inbox only after that peer has
// returned the last call's rows, and so has read it. It writes to a peer's outputs only after that
// peer has dispatched this call, and so has summed the last one's.
#include "cuda/parallel/exchange.h"

#include <algorithm>

#include "cuda/common/device.cuh"
#include "cuda/common/runtime.h"
#include "turnout/tile/ptx/system.h"

namespace turnout::cuda {
namespace {

constexpr int most_threads = 1024;
constexpr int piece_columns = 8;
constexpr int lane_slots = limits::top_k / tile::warp_threads;

TURNOUT_DEVICE int64_t id_offset_of(uint64_t call) { return static_cast<int64_t>(call << 16); }
static_assert(limits::experts <= 1 << 16);

/// Columns past the end are zero.
TURNOUT_DEVICE tile::Quad read_piece(const DispatchParams& params, int token, int column) {
  if (params.has_aligned_rows && column + piece_columns <= params.hidden)
    return *reinterpret_cast<const tile::Quad*>(&params.x.at<uint16_t>(token, column));
  tile::Quad piece = {};
#pragma unroll
  for (int i = 0; i < piece_columns; ++i) {
    if (column + i < params.hidden)
      piece.word[i / 2] |= uint32_t{params.x.at<uint16_t>(token, column + i)} << i % 2 * 16;
  }
  return piece;
}

/// Memory would idle until the plan is made, but this rank's own routes are known.
TURNOUT_DEVICE void prefetch_own_experts(const DispatchParams& params, int token) {
  const EarlyWeights& early = params.early;
  const int own = params.ranks.own;
  for (int i = static_cast<int>(threadIdx.x); i < params.top_k * early.pieces;
       i += static_cast<int>(blockDim.x)) {
    const int64_t id = params.ids.integer(token, i % params.top_k);
    if (id < params.first_experts[own] || id >= params.first_experts[own + 1]) continue;
    ptx::prefetch_bytes(early.data + (id - params.first_experts[own]) * early.expert_bytes +
                            int64_t{i / params.top_k} * early.stride,
                        EarlyWeights::piece_bytes);
  }
}

/// A CTA has one token. Each warp finds its ranks, and the first one also writes the routes.
__global__ void __launch_bounds__(most_threads)
    send_tokens(const __grid_constant__ DispatchParams params) {
  const int token = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  follow_previous_kernel();
  const PeerControl& control = params.ranks.control(params.ranks.own);
  const int64_t id_offset = id_offset_of(control.calls + 1);
  const bool has_failed = control.failure != 0;
  const int first_column = thread * piece_columns;
  const tile::Quad first_piece = read_piece(params, token, first_column);
  int64_t ids[lane_slots];
  float weights[lane_slots] = {};
#pragma unroll
  for (int i = 0; i < lane_slots; ++i) {
    const int slot = i * tile::warp_threads + thread % tile::warp_threads;
    ids[i] = slot < params.top_k ? params.ids.integer(token, slot) : -1;
    if (thread >= tile::warp_threads || slot >= params.top_k) continue;
    weights[i] = params.weights.real(token, slot);
    const int route = token * params.top_k + slot;
    const bool exists = ids[i] >= 0 && ids[i] < params.first_experts[params.ranks.count];
    params.inverse[route] = exists ? route : -1;
  }
  if (has_failed) return;  // A late rank may still be reading its inbox.

  const int64_t place = int64_t{params.ranks.own} * params.capacity + token;
#pragma unroll 1
  for (int rank = 0; rank < params.ranks.count; ++rank) {
    uint8_t* const buffer = params.ranks.buffers[rank];
    bool is_wanted = false;
#pragma unroll
    for (int i = 0; i < lane_slots; ++i) {
      if (ids[i] < params.first_experts[rank] || ids[i] >= params.first_experts[rank + 1]) continue;
      is_wanted = true;
      if (thread >= tile::warp_threads) continue;
      const int64_t route = place * params.top_k + i * tile::warp_threads + thread;
      reinterpret_cast<int64_t*>(buffer + params.buffer.ids)[route] =
          ids[i] - params.first_experts[rank] + id_offset;
      reinterpret_cast<float*>(buffer + params.buffer.weights)[route] = weights[i];
    }
    if (ptx::ballot(is_wanted) == 0) continue;
    auto* const row = reinterpret_cast<tile::Quad*>(buffer + params.buffer.rows +
                                                    place * params.buffer.row_bytes);
    if (first_column < params.hidden) row[thread] = first_piece;
    for (int piece = thread + most_threads; piece * piece_columns < params.hidden;
         piece += most_threads) {
      row[piece] = read_piece(params, token, piece * piece_columns);
    }
  }
  if (ptx::has_tma()) prefetch_own_experts(params, token);
}

/// Returns 0 once `flag` shows this call, or else one plus the rank that is missing.
TURNOUT_DEVICE int64_t wait_for(const uint64_t* flag, uint64_t call, int rank, uint64_t timeout) {
  uint64_t seen = ptx::load_acquire_system(flag);
  if (seen < call) {
    const uint64_t start = ptx::nanoseconds();
    while ((seen = ptx::load_acquire_system(flag)) < call) {
      if (ptx::nanoseconds() - start > timeout) return rank + 1;
      ptx::poll_system_again();
    }
  }
  return seen >= PeerControl::failed ? static_cast<int64_t>(seen - PeerControl::failed) : 0;
}

/// A thread has one rank. A rank that has failed says so, which spares the others their wait.
__global__ void __launch_bounds__(round_up<int>(limits::peers, tile::warp_threads))
    meet_ranks(const __grid_constant__ MeetParams params) {
  const RankTable& ranks = params.ranks;
  const int rank = static_cast<int>(threadIdx.x);
  const int meeting = static_cast<int>(params.meeting);
  PeerControl& own = ranks.control(ranks.own);
  ptx::wait_for_previous_kernel();
  if (params.releases_early) ptx::launch_dependents();
  const uint64_t call = own.calls + 1;
  int64_t failure = own.failure;
  if (rank < ranks.count) {
    ptx::store_release_system(&ranks.control(rank).flags[meeting][ranks.own],
                              failure != 0 ? PeerControl::failed + failure : call);
    if (failure == 0)
      failure = wait_for(&own.flags[meeting][rank], call, rank, params.timeout_nanoseconds);
    own.distances[rank] = static_cast<int64_t>(reinterpret_cast<uintptr_t>(ranks.buffers[rank]) -
                                               reinterpret_cast<uintptr_t>(&own));
  }
  auto* const by_warp = reinterpret_cast<uint32_t*>(ptx::shared_memory());
  const uint32_t in_warp = ptx::warp_max(static_cast<uint32_t>(failure));
  if (rank % tile::warp_threads == 0) by_warp[rank / tile::warp_threads] = in_warp;
  ptx::block_sync();
  if (rank != 0) return;
  for (int warp = 0; warp * tile::warp_threads < ranks.count; ++warp)
    failure = max(failure, int64_t{by_warp[warp]});
  // After a failure no id is in range, since a late rank's may change while the plan reads them.
  own.id_offset = failure != 0 ? -id_offset_of(1) : id_offset_of(call);
  if (params.meeting == Meeting::returned) own.calls = call;
  if (failure == 0) return;
  own.failure = failure;
  if (params.host_failure != nullptr)
    ptx::store_release_system(reinterpret_cast<uint64_t*>(params.host_failure), failure);
}

}  // namespace

void dispatch(const DispatchParams& params, cudaStream_t stream) {
  const int pieces = ceil_div(params.hidden, piece_columns);
  launch(send_tokens,
         {.ctas = params.tokens,
          .threads = std::min(round_up(pieces, tile::warp_threads), most_threads),
          .pdl = true},
         params, stream);
}

void meet(const MeetParams& params, cudaStream_t stream) {
  const int warps = ceil_div(params.ranks.count, tile::warp_threads);
  launch(meet_ranks,
         {.threads = warps * tile::warp_threads, .shared_bytes = warps * 4, .pdl = true}, params,
         stream);
}

}  // namespace turnout::cuda
