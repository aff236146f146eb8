// The launches of a layer across ranks: dispatch, a meeting, the experts on the inbox, a meeting,
// and the combine.
#include <algorithm>
#include <cstdlib>

#include "cuda/activations/combine.h"
#include "cuda/operations.h"
#include "cuda/parallel/exchange.h"

namespace turnout::cuda {
namespace {

class PeerLayer {
 public:
  PeerLayer(const LayerCall& call, const Peers& peers, const Resources& resources, const Gpu& gpu)
      : call_(call),
        peers_(peers),
        resources_(resources),
        gpu_(gpu),
        stream_(static_cast<cudaStream_t>(resources.stream)),
        top_k_(call.routing.top_k),
        ranks_{static_cast<int32_t>(peers.ranks.size()), peers.rank},
        buffer_(ranks_.count, peers.capacity, top_k_, call.x.shape[1]) {
    for (int rank = 0; rank < ranks_.count; ++rank) {
      ranks_.buffers[rank] = static_cast<uint8_t*>(peers.ranks[rank].buffer);
      all_experts_ += peers.ranks[rank].experts;
    }
    WorkspaceCutter workspace(resources.workspace);
    inverse_ = workspace.take<int32_t>(peers.capacity * top_k_);
    resources_.workspace = workspace.take<uint8_t>(0);
    resources_.workspace_bytes -= workspace.used_bytes();
  }

  void run() const {
    const FusedCall inbox = inbox_call();
    const CombineParams sum = {.out = matrix_of(call_.out),
                               .rows = matrix_of(inbox.out),
                               .addend = matrix_of(call_.options.addend),
                               .inverse = inverse_,
                               .tokens = static_cast<int32_t>(call_.x.shape[0]),
                               .top_k = top_k_,
                               .channels = static_cast<int32_t>(call_.x.shape[1]),
                               .failure = &ranks_.control(ranks_.own).failure};
    if (sum.tokens > 0) dispatch(dispatch_params(), stream_);
    meet(meeting(Meeting::dispatched, inbox.x.shape[0] <= 256), stream_);
    run_inbox(inbox, resources_, gpu_);
    meet(meeting(Meeting::returned, sum.tokens > 0 && combine_ctas(sum) <= gpu_.sm_count / 8),
         stream_);
    if (sum.tokens > 0) combine(sum, stream_);
  }

 private:
  /// Of `routes` that are spread evenly over all experts.
  int64_t own_share(int64_t routes) const {
    return ceil_div<int64_t>(routes * call_.experts.up.spec.experts, all_experts_);
  }

  /// The host knows nothing of other ranks' tokens, so the GEMMs are configured for a full inbox.
  FusedCall inbox_call() const {
    const int64_t tokens = ranks_.count * peers_.capacity;
    const int64_t hidden = call_.x.shape[1];
    const auto matrix = [&](int64_t offset, DType dtype, int64_t rows, int64_t columns,
                            int64_t stride) -> TensorView {
      return {ranks_.buffers[ranks_.own] + offset,
              dtype,
              call_.x.device,
              2,
              {rows, columns},
              {stride, 1}};
    };
    const int64_t stride = buffer_.row_bytes / 2;
    FusedCall inbox = {
        {.out = matrix(buffer_.outputs, call_.x.dtype, peers_.capacity * top_k_, hidden, stride),
         .x = matrix(buffer_.rows, call_.x.dtype, tokens, hidden, stride),
         .ids = matrix(buffer_.ids, DType::int64, tokens, top_k_, top_k_),
         .weights = matrix(buffer_.weights, DType::float32, tokens, top_k_, top_k_),
         .routing = call_.routing,
         .experts = call_.experts}};
    inbox.senders = {&ranks_.control(ranks_.own), static_cast<int32_t>(peers_.capacity * top_k_),
                     buffer_.row_bytes};
    inbox.expected_rows = own_share(tokens * top_k_);
    return inbox;
  }

  /// With more routes than experts, the plan prefetches from all of them.
  EarlyWeights early_weights() const {
    const PackedWeight& up = call_.experts.up;
    const int64_t routes = own_share(call_.x.shape[0] * top_k_);
    if (up.in_place.present ||
        own_share(ranks_.count * peers_.capacity * top_k_) >= up.spec.experts)
      return {};
    const int64_t bytes = weight_layout(up).expert_bytes;
    const char* trial = std::getenv("PEER_MB");  // TRIAL
    const int64_t budget = trial ? std::atoll(trial) << 20 : gpu_.l2_bytes / 4;
    const int64_t pieces = std::min(bytes, budget / routes) / EarlyWeights::piece_bytes;
    if (pieces == 0) return {};
    return {static_cast<const uint8_t*>(up.data), bytes, static_cast<int32_t>(pieces),
            static_cast<int32_t>(std::min<int64_t>(bytes / pieces, 1 << 30) / 128 * 128)};
  }

  DispatchParams dispatch_params() const {
    DispatchParams params = {.x = matrix_of(call_.x),
                             .ids = matrix_of(call_.ids),
                             .weights = matrix_of(call_.weights),
                             .tokens = static_cast<int32_t>(call_.x.shape[0]),
                             .top_k = top_k_,
                             .hidden = static_cast<int32_t>(call_.x.shape[1]),
                             .capacity = static_cast<int32_t>(peers_.capacity),
                             .has_aligned_rows = has_aligned_rows(matrix_of(call_.x)),
                             .buffer = buffer_,
                             .inverse = inverse_,
                             .early = early_weights(),
                             .ranks = ranks_};
    for (int rank = 0; rank < ranks_.count; ++rank)
      params.first_experts[rank + 1] = params.first_experts[rank] + peers_.ranks[rank].experts;
    return params;
  }

  MeetParams meeting(Meeting which, bool releases_early) const {
    return {which, releases_early, static_cast<uint64_t>(peers_.timeout_seconds * 1e9),
            peers_.failure, ranks_};
  }

  const LayerCall& call_;
  const Peers& peers_;
  Resources resources_;
  const Gpu& gpu_;
  cudaStream_t stream_;
  int32_t top_k_;
  RankTable ranks_;
  PeerBuffer buffer_;
  int64_t all_experts_ = 0;
  int32_t* inverse_ = nullptr;
};

}  // namespace

size_t peer_workspace_bytes(const Experts& experts, const Peers& peers, int64_t top_k,
                            DType dtype) {
  WorkspaceCutter workspace(nullptr);
  workspace.take<int32_t>(peers.capacity * top_k);
  const int64_t tokens = static_cast<int64_t>(peers.ranks.size()) * peers.capacity;
  return workspace.used_bytes() + inbox_workspace_bytes(experts, tokens, top_k, dtype);
}

void peer_layer(const LayerCall& call, const Peers& peers, const Resources& resources,
                const Gpu& gpu) {
  PeerLayer(call, peers, resources, gpu).run();
}

}  // namespace turnout::cuda
