// The calls of turnout/peers.h, and their checks.
#include "turnout/peers.h"

#include "api/checks.h"
#include "api/dispatch.h"
#include "core/limits.h"
#include "core/peer_buffer.h"

namespace turnout {
namespace {

void check_sizes(int64_t ranks, int64_t capacity, int64_t top_k) {
  check_range("the number of ranks", ranks, 1, limits::peers);
  check_routes(0, top_k);
  check_range("capacity", capacity, 1, limits::routes / top_k / ranks,
              ", so that the routes of all ranks fit in one call");
}

void check_peers(const Peers& peers, const Experts& experts, int64_t top_k) {
  const auto ranks = static_cast<int64_t>(peers.ranks.size());
  check_sizes(ranks, peers.capacity, top_k);
  check_range("rank", peers.rank, 0, ranks - 1);
  if (!(peers.timeout_seconds > 0 && peers.timeout_seconds <= 1e9)) {
    fail("timeout_seconds is ", peers.timeout_seconds, "; it must be above 0 and at most 1e9");
  }
  for (const Peer& peer : peers.ranks) {
    check_range("the number of a rank's experts", peer.experts, 1, limits::experts);
  }
  if (const int64_t own = peers.ranks[peers.rank].experts; own != experts.up.spec.experts) {
    fail("peers gives this rank ", own, " experts, but it has ", experts.up.spec.experts,
         "; pass only its own");
  }
}

}  // namespace

size_t peer_buffer_bytes(int64_t ranks, int64_t capacity, int64_t top_k, int64_t hidden) {
  check_sizes(ranks, capacity, top_k);
  check_range("hidden", hidden, 1, limits::features);
  return static_cast<size_t>(PeerBuffer(ranks, capacity, top_k, hidden).bytes);
}

size_t peer_workspace_bytes(const Experts& experts, const Peers& peers, int64_t top_k,
                            DType dtype) {
  CallCheck check("up", experts.up.device);
  check_experts(check, experts);
  const GpuBackend& backend = gpu_backend_for(experts.up.device, "the peer transport");
  check_activation_type("x", dtype, experts.up);
  check_activation_type("x", dtype, experts.down);
  check_peers(peers, experts, top_k);
  return with_alignment_slack(backend.peer_workspace_bytes(experts, peers, top_k, dtype));
}

void run_peer_experts(const TensorView& out, const TensorView& x, const TensorView& ids,
                      const TensorView& weights, const Experts& experts, const Peers& peers,
                      const TensorView& addend, const Resources& resources) {
  CallCheck check("the experts' weight", experts.up.device);
  check_experts(check, experts);
  check_packed_data(check, "up", experts.up);
  check_packed_data(check, "down", experts.down);
  check_x(check, x, {}, experts.up);
  const int64_t tokens = x.shape[0];
  const int64_t hidden = x.shape[1];
  check.input("ids", ids, {index_types, {tokens, any_size}, "[tokens, top_k]"});
  const int64_t top_k = ids.shape[1];
  check.input("weights", weights, {float_types, {tokens, top_k}, "[tokens, top_k]"});
  check.optional_input("addend", addend, {float_types, {tokens, hidden}, "[tokens, hidden]"});
  check.output("out", out, {{x.dtype}, {tokens, hidden}, "[tokens, hidden]"});
  const Resources lent =
      check.lend(resources, peer_workspace_bytes(experts, peers, top_k, x.dtype));
  if (tokens > peers.capacity) {
    fail("x has ", tokens, " tokens, over the capacity of ", peers.capacity,
         "; split the batch or build the layer with a larger capacity");
  }
  for (const Peer& peer : peers.ranks) {
    if (peer.buffer == nullptr || reinterpret_cast<uintptr_t>(peer.buffer) % PeerBuffer::alignment)
      fail("a rank's buffer is at ", peer.buffer, "; it must be mapped, and aligned to 256 bytes");
  }
  const auto ranks = static_cast<int64_t>(peers.ranks.size());
  check.memory("this rank's buffer", peers.ranks[peers.rank].buffer,
               peer_buffer_bytes(ranks, peers.capacity, top_k, hidden), true);
  check.check_overlaps(&x);
  gpu_backend_for(x.device, "the peer transport")
      .peer_layer({.out = out,
                   .x = x,
                   .ids = ids,
                   .weights = weights,
                   .routing = {.top_k = static_cast<int32_t>(top_k)},
                   .experts = experts,
                   .options = {.addend = addend}},
                  peers, lent);
}

}  // namespace turnout
