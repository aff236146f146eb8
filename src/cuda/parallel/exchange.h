// The kernels through which ranks write to each other's buffers, and wait for each other.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/peer_buffer.h"
#include "cuda/common/matrix.h"

namespace turnout::cuda {

struct RankTable {
  int32_t count = 0;
  int32_t own = 0;
  uint8_t* buffers[limits::peers] = {};

  TURNOUT_HOST_DEVICE PeerControl& control(int rank) const {
    return *reinterpret_cast<PeerControl*>(buffers[rank]);
  }
};

/// The up weights of this rank's experts, of which a dispatch asks L2 for some.
struct EarlyWeights {
  static constexpr int piece_bytes = 8192;

  const uint8_t* data = nullptr;
  int64_t expert_bytes = 0;
  int32_t pieces = 0;  ///< Of each route's expert, evenly spaced.
  int32_t stride = 0;
};

struct DispatchParams {
  Matrix x = {};
  Matrix ids = {};
  Matrix weights = {};
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t hidden = 0;
  int32_t capacity = 0;
  bool has_aligned_rows = false;
  PeerBuffer buffer = {};
  int32_t* inverse = nullptr;  ///< For `combine`.
  EarlyWeights early = {};
  RankTable ranks = {};
  int32_t first_experts[limits::peers + 1] = {};
};

/// Stores each token once at every rank that has one of its experts, with the routes to those.
void dispatch(const DispatchParams& params, cudaStream_t stream);

struct MeetParams {
  Meeting meeting = Meeting::dispatched;
  /// Whether the next kernel's CTAs may take their places during the wait. Many would keep out
  /// whatever else on this GPU the other ranks are waiting for.
  bool releases_early = false;
  uint64_t timeout_nanoseconds = 0;
  int64_t* host_failure = nullptr;
  RankTable ranks = {};
};

/// Tells every rank that this one's earlier kernels are complete, and waits for the same from each.
void meet(const MeetParams& params, cudaStream_t stream);

}  // namespace turnout::cuda
