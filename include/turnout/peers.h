// Expert parallelism from inside the kernels, for GPUs that can write each other's memory. Each
// rank has its own tokens and a run of the experts. docs/scaling.md describes the protocol.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "turnout/experts.h"

namespace turnout {

struct Peer {
  /// The rank's buffer, as this process has mapped it: `peer_buffer_bytes` bytes, aligned to 256,
  /// and all zero before any rank's first call.
  void* buffer = nullptr;
  int32_t experts = 0;  ///< They follow those of the ranks before it.
};

/// All ranks have the same `capacity`, and give their calls the same top_k, hidden size and type.
struct Peers {
  std::span<const Peer> ranks = {};
  int32_t rank = 0;
  int64_t capacity = 0;  ///< The most tokens of one rank in a call.
  double timeout_seconds = 60.0;
  /// Optional memory that the GPU can write and the host can read. It gets one plus the number of a
  /// rank that was missing.
  int64_t* failure = nullptr;
};

TURNOUT_API size_t peer_buffer_bytes(int64_t ranks, int64_t capacity, int64_t top_k,
                                     int64_t hidden);

TURNOUT_API size_t peer_workspace_bytes(const Experts& experts, const Peers& peers, int64_t top_k,
                                        DType dtype);

/// `run_experts` with global ids and the same bits, where `experts` are this rank's. Every rank
/// must call, even with no tokens, and one call at a time may use a buffer. If a rank has not come
/// within the timeout, all of `out` is NaN, in this call and in each later one on these buffers.
TURNOUT_API void run_peer_experts(const TensorView& out, const TensorView& x, const TensorView& ids,
                                  const TensorView& weights, const Experts& experts,
                                  const Peers& peers, const TensorView& addend,
                                  const Resources& resources);

}  // namespace turnout
