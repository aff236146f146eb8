// The calls of turnout/route.h and turnout/plan.h, and their checks.
#include <cmath>

#include "api/checks.h"
#include "api/dispatch.h"
#include "core/limits.h"
#include "turnout/plan.h"
#include "turnout/route.h"

namespace turnout {
namespace {

void check_groups(const RouteOptions& options, int64_t experts) {
  if (options.num_groups < 1 || experts % options.num_groups != 0) {
    fail("num_groups is ", options.num_groups, "; it must divide the ", experts,
         " experts evenly, or be 1 for no groups");
  }
  check_range("top_groups", options.top_groups, 1, options.num_groups, ", which is num_groups");
  const int64_t candidates = experts / options.num_groups * options.top_groups;
  if (options.top_k > candidates) {
    fail("top_k is ", options.top_k, ", but top_groups ", options.top_groups, " of num_groups ",
         options.num_groups, " hold only ", candidates,
         " experts; lower top_k or raise top_groups");
  }
  if (options.group_score < GroupScore::automatic || options.group_score > GroupScore::best_two) {
    fail("group_score is ", static_cast<int>(options.group_score),
         "; use a member of turnout::GroupScore");
  }
}

}  // namespace

void check_routes(int64_t tokens, int64_t top_k) {
  check_range("top_k, the number of routes a token,", top_k, 1, limits::top_k);
  if (tokens < 0 || tokens > limits::routes / top_k) {
    fail("there are ", tokens, " tokens with top_k ", top_k, "; a call takes from 0 to ",
         limits::routes, " routes, so split the batch");
  }
}

RouteOptions check_routing(CallCheck& check, int64_t experts, const RouteOptions& options) {
  check_range("the number of experts in logits", experts, 1, limits::experts);
  if (options.top_k > experts) {
    fail("top_k is ", options.top_k, ", but there are only ", experts,
         " experts; a token's experts are distinct, so lower top_k");
  }
  check_routes(0, options.top_k);
  if (options.scoring < Scoring::softmax || options.scoring > Scoring::sqrt_softplus) {
    fail("scoring is ", static_cast<int>(options.scoring), "; use a member of turnout::Scoring");
  }
  if (!std::isfinite(options.scale)) {
    fail("scale is ", options.scale, "; use a number that is finite in float32");
  }
  check_groups(options, experts);
  check.optional_input("bias", options.bias, {float_types, {experts}, "[experts]"});

  RouteOptions decided = options;
  if (options.group_score == GroupScore::automatic) {
    decided.group_score = options.bias.present() ? GroupScore::best_two : GroupScore::best;
  }
  return decided;
}

RouteOptions check_routing(CallCheck& check, const TensorView& logits,
                           const RouteOptions& options) {
  check.input("logits", logits, {float_types, {any_size, any_size}, "[tokens, experts]"});
  const RouteOptions decided = check_routing(check, logits.shape[1], options);
  check_routes(logits.shape[0], options.top_k);
  return decided;
}

void route(const TensorView& ids, const TensorView& weights, const TensorView& logits,
           const RouteOptions& options, const Resources& resources) {
  CallCheck check("logits", logits.device);
  const RouteOptions decided = check_routing(check, logits, options);
  const auto shape = {logits.shape[0], int64_t{options.top_k}};
  check.output("ids", ids, {{DType::int32}, shape, "[tokens, top_k]"});
  check.output("weights", weights, {{DType::float32}, shape, "[tokens, top_k]"});
  const Resources lent = check.lend(resources, 0);
  check.check_overlaps();
  const Backend& backend = backend_for(logits.device);
  if (logits.shape[0] != 0) backend.route(ids, weights, logits, decided, lent);
}

void check_plan_input(CallCheck& check, const TensorView& ids, int64_t num_experts) {
  check.input("ids", ids, {index_types, {any_size, any_size}, "[tokens, top_k]"});
  check_routes(ids.shape[0], ids.shape[1]);
  check_range("num_experts", num_experts, 1, limits::experts);
}

size_t plan_workspace_bytes(Device device, int64_t routes, int64_t num_experts) {
  check_range("routes", routes, 0, limits::routes);
  check_range("num_experts", num_experts, 1, limits::experts);
  return with_alignment_slack(backend_for(device).plan_workspace_bytes(routes, num_experts));
}

void plan(const Plan& out, const TensorView& ids, int64_t num_experts, const Resources& resources) {
  CallCheck check("ids", ids.device);
  check_plan_input(check, ids, num_experts);
  const auto output = [&](const char* name, const TensorView& tensor, int64_t length,
                          const char* axes) {
    check.output(name, tensor, {{DType::int32}, {length}, axes});
    if (!has_no_gaps(tensor)) {
      fail(name, " has stride ", tensor.strides[0], "; a plan's outputs must have stride 1");
    }
  };
  const int64_t routes = ids.shape[0] * ids.shape[1];
  output("counts", out.counts, num_experts, "[experts]");
  output("offsets", out.offsets, num_experts + 1, "[experts + 1]");
  output("packed_token", out.packed_token, routes, "[routes]");
  output("packed_expert", out.packed_expert, routes, "[routes]");
  output("packed_slot", out.packed_slot, routes, "[routes]");
  output("inverse", out.inverse, routes, "[routes]");
  const Resources lent =
      check.lend(resources, plan_workspace_bytes(ids.device, routes, num_experts));
  check.check_overlaps();
  backend_for(ids.device).plan(out, ids, num_experts, lent);
}

}  // namespace turnout
