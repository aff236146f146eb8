// The functions of `ExpertParallel`. Those of the collective transport trust the indices that its
// earlier steps have made.
#include <vector>

#include "api/checks.h"
#include "api/dispatch.h"
#include "core/messages.h"
#include "ffi/bind.h"
#include "turnout/peers.h"

namespace turnout::ffi {
namespace {

constexpr const char* route_axes = "[tokens, top_k]";

void check_places(CallCheck& check, const TensorView& places) {
  check.input("places", places, {{DType::int32}, {any_size, 3}, "[experts, 3]"});
}

TokenRows read_tokens(Reader& read) {
  return {read.tensor("x"), read.tensor("scales"), read.tensor("ids"), read.tensor("weights")};
}

}  // namespace

TURNOUT_BIND(void, address_routes) {
  const AddressCall call = {read.tensor("messages"),   read.tensor("results"),
                            read.tensor("fixed_rows"), read.tensor("ids"),
                            read.tensor("places"),     read.integer("by_route") != 0};
  CallCheck check("ids", call.ids.device);
  check.input("ids", call.ids, {index_types, {any_size, any_size}, route_axes});
  check_routes(call.ids.shape[0], call.ids.shape[1]);
  check_places(check, call.places);
  const auto shape = {call.ids.shape[0], call.ids.shape[1]};
  for (const TensorView* out : {&call.messages, &call.results, &call.fixed_rows})
    check.output("an output", *out, {{DType::int32}, shape, route_axes});
  if (call.ids.shape[0] != 0)
    backend_for(call.ids.device).address_routes(call, read.resources(call.ids.device));
}

TURNOUT_BIND(void, pack_messages) {
  const PackCall call = {read_tokens(read), read_tokens(read), read.tensor("tokens"),
                         read.tensor("selectors"), read.tensor("places")};
  const Device device = call.out.x.device;
  CallCheck check("the messages", device);
  const auto rows = {call.out.x.shape[0]};
  check.input("tokens", call.tokens, {{DType::int32}, rows, "[messages]"});
  check.input("selectors", call.selectors, {{DType::int32}, rows, "[messages]"});
  const auto routes = {call.in.x.shape[0], call.in.ids.shape[1]};
  check.input("ids", call.in.ids, {index_types, routes, route_axes});
  check.input("weights", call.in.weights, {float_types, routes, route_axes});
  check.check_device("x", call.in.x.device);
  if (call.places.present()) check_places(check, call.places);
  if (call.tokens.shape[0] != 0) backend_for(device).pack_messages(call, read.resources(device));
}

TURNOUT_BIND(void, combine) {
  const CombineCall call = {read.tensor("out"), read.tensor("results"), read.tensor("rows"),
                            read.tensor("weights"), read.tensor("addend")};
  CallCheck check("out", call.out.device);
  check.input("rows", call.rows, {{DType::int32}, {any_size, any_size}, route_axes});
  const int64_t tokens = call.rows.shape[0];
  check_routes(tokens, call.rows.shape[1]);
  check.optional_input("weights", call.weights,
                       {float_types, {tokens, call.rows.shape[1]}, route_axes});
  check.output("out", call.out, {float_types, {tokens, any_size}, "[tokens, hidden]"});
  const int64_t hidden = call.out.shape[1];
  check.input("results", call.results, {float_types, {any_size, hidden}, "[rows, hidden]"});
  check.optional_input("the output of shared", call.addend,
                       {float_types, {tokens, hidden}, "[tokens, hidden]"});
  if (tokens != 0) backend_for(call.out.device).combine(call, read.resources(call.out.device));
}

TURNOUT_BIND(size_t, peer_buffer_bytes) {
  const int64_t ranks = read.integer("ranks");
  const int64_t capacity = read.integer("capacity");
  const int64_t top_k = read.integer("top_k");
  return turnout::peer_buffer_bytes(ranks, capacity, top_k, read.integer("hidden"));
}

/// `ranks` is an int64 tensor on the host, with each rank's address and its number of experts.
TURNOUT_BIND(void, peer_layer) {
  const TensorView out = read.tensor("out");
  const TensorView x = read.tensor("x");
  const TensorView ids = read.tensor("ids");
  const TensorView weights = read.tensor("weights");
  const TensorView addend = read.tensor("addend");
  const TensorView table = read.tensor("ranks");
  CallCheck("the host", {}).input("ranks", table, {{DType::int64}, {any_size, 2}, "[ranks, 2]"});
  std::vector<Peer> ranks(table.shape[0]);
  for (int64_t rank = 0; rank < table.shape[0]; ++rank) {
    ranks[rank] = {element_of<void*>(table, rank, 0),
                   static_cast<int32_t>(element_of<int64_t>(table, rank, 1))};
  }
  const Peers peers = {ranks, read.small_integer("rank"), read.integer("capacity"),
                       read.number("timeout"), static_cast<int64_t*>(read.tensor("failure").data)};
  Allocator& allocator = read.allocator(x.device);
  Resources resources = read.resources(x.device);
  read.settings();
  const Experts experts = read.experts();
  resources.workspace_bytes = peer_workspace_bytes(experts, peers, ids.shape[1], x.dtype);
  resources.workspace = allocator.allocate(resources.workspace_bytes, "workspace");
  run_peer_experts(out, x, ids, weights, experts, peers, addend, resources);
}

}  // namespace turnout::ffi
