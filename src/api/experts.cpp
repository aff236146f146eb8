#include "turnout/experts.h"

#include <algorithm>
#include <cmath>

#include "api/checks.h"
#include "api/dispatch.h"
#include "core/limits.h"

namespace turnout {
namespace {

void check_activation(const Activation& activation) {
  if (activation.kind < ActivationKind::identity || activation.kind > ActivationKind::situ) {
    fail("activation.kind is ", static_cast<int>(activation.kind),
         "; use a member of turnout::ActivationKind");
  }
  const auto require = [](const char* name, float value, bool holds, const char* rule) {
    if (!holds) fail("activation.", name, " is ", value, "; it must be ", rule);
  };
  const auto finite = [&](const char* name, float value) {
    require(name, value, std::isfinite(value), "finite");
  };
  const auto upper_limit = [&](const char* name, float value) {
    require(name, value, value > -Activation::no_limit, "a number, or infinity for no limit");
  };
  const auto softcap = [&](const char* name, float value) {
    require(name, value, std::isfinite(value) && value > 0, "finite and above 0");
  };
  finite("alpha", activation.alpha);
  finite("up_offset", activation.up_offset);
  upper_limit("gate_limit", activation.gate_limit);
  upper_limit("output_limit", activation.output_limit);
  require("up_limit", activation.up_limit, activation.up_limit >= 0, "0 or more");
  softcap("gate_softcap", activation.gate_softcap);
  softcap("up_softcap", activation.up_softcap);
}

void check_projections(const PackedWeight& up, const PackedWeight& down) {
  check_packed("up", up);
  check_packed("down", down);
  const auto found = {down.spec.experts, down.spec.out_features, down.spec.in_features};
  const auto needed = {up.spec.experts, up.spec.in_features, up.spec.out_features};
  if (!std::ranges::equal(found, needed)) {
    fail("down has shape ", Sizes{found},
         "; to match up it must be [experts, hidden, inner] = ", Sizes{needed});
  }
  if (down.gated) fail("down is gated; pack the gate with up");
  if (down.compute != up.compute) {
    fail("down has ", down.compute, " compute, but up has ", up.compute,
         "; pack both for the same compute type");
  }
}

void check_layer_type(const char* name, DType type, const Experts& experts) {
  check_activation_type(name, type, experts.up);
  check_activation_type(name, type, experts.down);
}

size_t workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k, DType dtype) {
  check_routes(tokens, top_k);
  const Backend& backend = backend_for(experts.up.device);
  if (tokens == 0) return 0;
  return with_alignment_slack(backend.layer_workspace_bytes(experts, tokens, top_k, dtype));
}

void check_input(CallCheck& check, const TensorView& x, const Experts& experts,
                 const ExpertsOptions& options) {
  check_experts(check, experts);
  check_packed_data(check, "up", experts.up);
  check_packed_data(check, "down", experts.down);
  check_x(check, x, options.x_scales, experts.up);
  check.optional_input("addend", options.addend,
                       {float_types, {x.shape[0], x.shape[1]}, "[tokens, hidden]"});
  if (options.expert_map.present()) {
    check.input("expert_map", options.expert_map, {index_types, {any_size}, "[global experts]"});
    check_range("the length of expert_map", options.expert_map.shape[0], 1, limits::experts);
  }
}

/// What both calls do once their routes are checked. `x` is the view that `check` knows.
void finish(CallCheck& check, const TensorView& x, LayerCall& call, const Resources& resources) {
  const TensorView& out = call.out;
  const bool quantized = call.options.x_scales.present();
  const DType widest = runs_gpu_kernels(x.device) ? x.dtype : DType::float32;
  const TypeSet out_types = quantized ? float_types : TypeSet{x.dtype, widest};
  check.output("out", out, {out_types, {x.shape[0], x.shape[1]}, "[tokens, hidden]"});
  check_layer_type(quantized ? "out" : "x", quantized ? out.dtype : x.dtype, call.experts);
  const size_t bytes = workspace_bytes(call.experts, x.shape[0], call.routing.top_k, out.dtype);
  const Resources lent = check.lend(resources, bytes);
  check.check_overlaps(&x);
  if (quantized) call.experts.up_static_scales = {};  // The codes of x came with their own.
  if (x.shape[0] != 0) backend_for(x.device).layer(call, lent);
}

}  // namespace

void check_experts(CallCheck& check, const Experts& experts) {
  check_projections(experts.up, experts.down);
  check.check_device("down", experts.down.device);
  check_activation(experts.activation);
  if (experts.gate_bias.present() && !experts.up.gated) {
    fail("gate_bias was given, but there is no gate; pass a gate or leave gate_bias out");
  }
  const WeightSpec& up = experts.up.spec;
  const auto inner = {up.experts, up.out_features};
  const auto hidden = {up.experts, up.in_features};
  check.optional_input("up_bias", experts.up_bias, {float_types, inner, "[experts, inner]"});
  check.optional_input("gate_bias", experts.gate_bias, {float_types, inner, "[experts, inner]"});
  check.optional_input("down_bias", experts.down_bias, {float_types, hidden, "[experts, hidden]"});
  check_static_scales(check, "up_static_scales", experts.up_static_scales, experts.up);
  check_static_scales(check, "down_static_scales", experts.down_static_scales, experts.down);
}

size_t experts_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k, DType dtype) {
  CallCheck check("up", experts.up.device);
  check_experts(check, experts);
  check_layer_type("x or out", dtype, experts);
  return workspace_bytes(experts, tokens, top_k, dtype);
}

void run_experts(const TensorView& out, const TensorView& x, const TensorView& ids,
                 const TensorView& weights, const Experts& experts, const ExpertsOptions& options,
                 const Resources& resources) {
  CallCheck check("the experts' weight", experts.up.device);
  check_input(check, x, experts, options);
  check.input("ids", ids, {index_types, {x.shape[0], any_size}, "[tokens, top_k]"});
  check_routes(ids.shape[0], ids.shape[1]);
  check.input("weights", weights, {float_types, {ids.shape[0], ids.shape[1]}, "[tokens, top_k]"});
  LayerCall call = {
      .out = out,
      .x = x,
      .ids = ids,
      .weights = weights,
      .routing = {.top_k = static_cast<int32_t>(ids.shape[1]), .group_score = GroupScore::best},
      .experts = experts,
      .options = options};
  finish(check, x, call, resources);
}

void run_moe(const TensorView& out, const TensorView& x, const TensorView& logits,
             const RouteOptions& routing, const Experts& experts, const ExpertsOptions& options,
             const Resources& resources) {
  CallCheck check("the experts' weight", experts.up.device);
  check_input(check, x, experts, options);
  const TensorView& map = options.expert_map;
  const auto shape = {x.shape[0], map.present() ? map.shape[0] : experts.up.spec.experts};
  check.input("logits", logits, {float_types, shape, "[tokens, experts]"});
  LayerCall call = {.out = out,
                    .x = x,
                    .logits = logits,
                    .routing = check_routing(check, logits, routing),
                    .experts = experts,
                    .options = options};
  finish(check, x, call, resources);
}

}  // namespace turnout
