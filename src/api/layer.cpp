#include "api/layer.h"

#include <algorithm>
#include <utility>

#include "api/checks.h"
#include "api/dispatch.h"
#include "core/limits.h"
#include "core/workspace.h"

namespace turnout {
namespace {

/// The checks of experts name `up`, `down_bias` and so on, which a layer may have twice.
void in_shared(const auto& checks) {
  try {
    checks();
  } catch (const ValueError& error) {
    fail("in shared, ", error.what());
  } catch (const TypeError& error) {
    fail<TypeError>("in shared, ", error.what());
  }
}

void check_router(const char* name, const PackedWeight& weight, int64_t outputs, int64_t hidden) {
  check_packed(name, weight);
  const auto found = {weight.spec.experts, weight.spec.out_features, weight.spec.in_features};
  const auto needed = {int64_t{1}, outputs, hidden};
  if (!std::ranges::equal(found, needed)) {
    fail(name, " has shape ", Sizes{found}, "; it must be [1, logits, hidden] = ", Sizes{needed});
  }
  if (weight.gated) fail(name, " is gated, which only experts can use; pack it on its own");
}

/// Everything but the routing and the packed memory. `logits` is their number for each token.
void check_parts(CallCheck& check, const Layer& layer, int64_t logits) {
  check_experts(check, layer.experts);
  const int64_t hidden = layer.experts.up.spec.in_features;
  if (layer.router) {
    check_router("router", *layer.router, logits, hidden);
    check.optional_input("router_bias", layer.router_bias, {float_types, {logits}, "[experts]"});
  } else if (layer.router_bias.present()) {
    fail("router_bias was given without router; pass a router, or add the bias to the logits");
  }
  if (layer.shared_gate) {
    if (!layer.shared) fail("shared_gate was given without shared; pass both or neither");
    check_router("shared_gate", *layer.shared_gate, 1, hidden);
  }
  if (!layer.shared) return;
  in_shared([&] { check_experts(check, *layer.shared); });
  const WeightSpec& shared = layer.shared->up.spec;
  if (shared.experts != 1 || shared.in_features != hidden) {
    fail("shared has ", shared.experts, " experts of hidden size ", shared.in_features,
         "; it must have one of hidden size ", hidden,
         ": join several along their inner dimension");
  }
}

void check_type(const char* name, DType type, const Experts& experts) {
  check_activation_type(name, type, experts.up);
  check_activation_type(name, type, experts.down);
}

void check_type(const char* name, DType type, const Layer& layer, const PackedWeight* router) {
  check_type(name, type, layer.experts);
  if (router) check_activation_type(name, type, *router);
  if (layer.shared_gate) check_activation_type(name, type, *layer.shared_gate);
  if (layer.shared) in_shared([&] { check_type(name, type, *layer.shared); });
}

void check_memory(CallCheck& check, const Experts& experts) {
  check_packed_data(check, "up", experts.up);
  check_packed_data(check, "down", experts.down);
}

TypeSet output_types(DType x_type, Device device) {
  return {x_type, runs_gpu_kernels(device) ? x_type : DType::float32};
}

/// What one step hands to a later one. These start the workspace, and the steps share the rest.
struct Intermediates {
  Intermediates(void* workspace, const Layer& layer, const TensorView& x,
                const PackedWeight* router) {
    WorkspaceCutter cutter(workspace);
    const auto take = [&](DType type, int64_t columns) {
      const void* data = cutter.take<std::byte>(x.shape[0] * columns * element_bytes(type));
      return view(data, type, {x.shape[0], columns}, x.device);
    };
    if (router) logits = take(DType::float32, router->spec.out_features);
    if (layer.shared_gate) gate_logits = take(DType::float32, 1);
    if (layer.shared) shared_out = take(x.dtype, x.shape[1]);
    bytes = cutter.used_bytes();
  }

  TensorView logits;
  TensorView gate_logits;
  TensorView shared_out;
  size_t bytes;
};

/// With `shared`, a GPU has room to run that expert in the same launches: one more route a token,
/// and for a small batch its own inner rows.
size_t routed_bytes(const Experts& experts, int64_t tokens, int64_t top_k, DType out_type,
                    const Experts* shared = nullptr) {
  check_routes(tokens, top_k);
  const Backend& backend = backend_for(experts.up.device);
  if (tokens == 0) return 0;
  if (shared == nullptr || backend.overlaps_steps())
    return backend.layer_workspace_bytes(experts, tokens, top_k, out_type);
  return backend.layer_workspace_bytes(experts, tokens, top_k + 1, out_type) +
         backend.layer_workspace_bytes(*shared, std::min<int64_t>(tokens, 8), 1, out_type);
}

/// The workspace of each step, which follows the intermediates. The routed experts get all that is
/// left.
struct StepResources {
  StepResources(const Resources& all, const Layer& layer, const TensorView& x,
                const PackedWeight* router_weight, size_t routed_bytes)
      : between(all.workspace, layer, x, router_weight), bytes(between.bytes) {
    const Backend& backend = backend_for(x.device);
    size_t start = between.bytes;
    const auto take = [&](size_t needed) {
      Resources step = all;
      if (all.workspace != nullptr) {
        step.workspace = static_cast<std::byte*>(all.workspace) + start;
        step.workspace_bytes -= start;
      }
      bytes = std::max(bytes, start + needed);
      if (backend.overlaps_steps()) start += round_up(needed, workspace_alignment);
      return step;
    };
    if (router_weight) router = take(backend.linear_workspace_bytes(x, *router_weight));
    if (layer.shared_gate) gate = take(backend.linear_workspace_bytes(x, *layer.shared_gate));
    if (layer.shared)
      shared = take(backend.layer_workspace_bytes(*layer.shared, x.shape[0], 1, x.dtype));
    routed = take(routed_bytes);
  }

  Intermediates between;
  size_t bytes;
  Resources router = {};
  Resources gate = {};
  Resources shared = {};
  Resources routed = {};
};

size_t workspace_bytes(const Layer& layer, const TensorView& x, const PackedWeight* router,
                       size_t routed_bytes) {
  if (x.shape[0] == 0) return 0;
  return with_alignment_slack(StepResources({}, layer, x, router, routed_bytes).bytes);
}

/// `call` gets its logits from `router` unless that is null, and needs none for a single expert.
Branch branch(const LayerCall& call, const PackedWeight* router, TensorView bias,
              const Resources& for_router, const Resources& for_experts) {
  Branch result = {
      .experts = call, .router_resources = for_router, .experts_resources = for_experts};
  if (bias.present()) {  // As one row.
    const int64_t size = bias.shape[0], step = bias.strides[0];
    bias = {bias.data, bias.dtype, bias.device, 2, {1, size}, {size * step, step}};
  }
  if (router != nullptr) {
    result.router = {.out = call.logits, .x = call.x, .weight = *router, .options = {.bias = bias}};
  } else if (!call.ids.present() && !call.logits.present()) {
    // The softmax of one logit is exactly 1, so any number that is on the device serves: the first
    // of x. A NaN gets the weight 0, but makes the token's whole output NaN in any case.
    result.experts.logits = call.x;
    result.experts.logits.shape[1] = 1;
  }
  return result;
}

void check_and_run(const TensorView& out, const Layer& layer, const LayerInputs& inputs,
                   const Resources& resources) {
  CheckedLayer call(layer, inputs);
  call.check_output(out);
  call.run(resources);
}

}  // namespace

CheckedLayer::CheckedLayer(const Layer& layer, const LayerInputs& inputs)
    : layer_(layer),
      inputs_(inputs),
      check_("the experts' weight", layer.experts.up.device),
      router_(layer.router && !inputs.logits.present() ? &*layer.router : nullptr) {
  const ExpertsOptions& options = inputs.options;
  const TensorView& x = inputs.x;
  int64_t logits = layer.experts.up.spec.experts;
  if (options.expert_map.present()) {
    check_.input("expert_map", options.expert_map, {index_types, {any_size}, "[global experts]"});
    logits = options.expert_map.shape[0];
    check_range("the length of expert_map", logits, 1, limits::experts);
  }
  check_parts(check_, layer, logits);
  check_memory(check_, layer.experts);
  if (layer.router) check_packed_data(check_, "router", *layer.router);
  if (layer.shared_gate) check_packed_data(check_, "shared_gate", *layer.shared_gate);
  if (layer.shared) in_shared([&] { check_memory(check_, *layer.shared); });

  check_x(check_, x, options.x_scales, layer.experts.up);
  const int64_t tokens = x.shape[0];
  check_.optional_input("addend", options.addend,
                        {float_types, {tokens, x.shape[1]}, "[tokens, hidden]"});
  if (layer.shared && options.addend.present()) {
    fail("addend was given, but the shared expert's output takes its place; add it to out instead");
  }
  if (inputs.ids.present()) {
    check_.input("ids", inputs.ids, {index_types, {tokens, any_size}, "[tokens, top_k]"});
    const int64_t top_k = inputs.ids.shape[1];
    check_routes(tokens, top_k);
    check_.input("weights", inputs.weights, {float_types, {tokens, top_k}, "[tokens, top_k]"});
    routing_ = {.top_k = static_cast<int32_t>(top_k), .group_score = GroupScore::best};
    return;
  }
  if (inputs.logits.present()) {
    check_.input("logits", inputs.logits, {float_types, {tokens, logits}, "[tokens, experts]"});
  } else if (!router_ && (logits != 1 || layer.routing.scoring != Scoring::softmax)) {
    fail("logits is missing, and the layer has no router; pass one or the other");
  }
  routing_ = check_routing(check_, logits, layer.routing);
  check_routes(tokens, routing_.top_k);
}

size_t CheckedLayer::check_output(const TensorView& out, const Resources* experts_workspace) {
  const TensorView& x = inputs_.x;
  const bool quantized = inputs_.options.x_scales.present();
  const TypeSet types = quantized ? float_types : output_types(x.dtype, x.device);
  out_ = out;
  check_.output("out", out_, {types, {x.shape[0], x.shape[1]}, "[tokens, hidden]"});
  check_type(quantized ? "out" : "x", quantized ? out.dtype : x.dtype, layer_, router_);
  size_t routed =
      routed_bytes(layer_.experts, x.shape[0], routing_.top_k, out.dtype,
                   layer_.shared && experts_workspace == nullptr ? &*layer_.shared : nullptr);
  if (experts_workspace != nullptr) {
    const size_t reported = with_alignment_slack(std::exchange(routed, 0));
    experts_resources_ = check_.lend(*experts_workspace, reported);
  }
  return workspace_bytes_ = workspace_bytes(layer_, x, router_, routed);
}

void CheckedLayer::run(const Resources& resources) {
  const TensorView& x = inputs_.x;
  const Resources lent = check_.lend(resources, workspace_bytes_);
  check_.check_overlaps(&x);
  if (x.shape[0] == 0) return;
  const StepResources steps(lent, layer_, x, router_, 0);
  const Intermediates& between = steps.between;

  WholeLayerCall call = {.routed = branch({.out = out_,
                                           .x = x,
                                           .ids = inputs_.ids,
                                           .weights = inputs_.weights,
                                           .logits = router_ ? between.logits : inputs_.logits,
                                           .routing = routing_,
                                           .experts = layer_.experts,
                                           .options = inputs_.options,
                                           .read_ahead = inputs_.read_ahead},
                                          router_, layer_.router_bias, steps.router,
                                          experts_resources_.value_or(steps.routed))};
  LayerCall& routed = call.routed.experts;
  // The codes of a quantized x came with their own scales.
  if (routed.options.x_scales.present()) routed.experts.up_static_scales = {};
  if (layer_.shared) {
    // The shared expert is routed too: its weight is the sigmoid of its gate's logit, or else 1.
    const PackedWeight* gate = layer_.shared_gate ? &*layer_.shared_gate : nullptr;
    const RouteOptions routing = {.scoring = gate ? Scoring::sigmoid : Scoring::softmax,
                                  .renormalize = false,
                                  .group_score = GroupScore::best};
    routed.options.addend = between.shared_out;
    call.shared = branch({.out = between.shared_out,
                          .x = x,
                          .logits = between.gate_logits,
                          .routing = routing,
                          .experts = *layer_.shared},
                         gate, {}, steps.gate, steps.shared);
  }
  backend_for(x.device).layer(call);
}

size_t experts_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k, DType dtype) {
  CallCheck check("up", experts.up.device);
  check_experts(check, experts);
  check_type("x or out", dtype, experts);
  return with_alignment_slack(routed_bytes(experts, tokens, top_k, dtype));
}

size_t layer_workspace_bytes(const Layer& layer, int64_t tokens, DType x_type,
                             std::optional<DType> out_type) {
  const PackedWeight& up = layer.experts.up;
  CallCheck check("the experts' weight", up.device);
  const PackedWeight* router = layer.router ? &*layer.router : nullptr;
  check_parts(check, layer, router ? router->spec.out_features : up.spec.experts);
  check_type("x", x_type, layer, router);
  const DType out = out_type.value_or(x_type);
  if (const TypeSet types = output_types(x_type, up.device); !types.contains(out)) {
    fail<TypeError>("out_type is ", out, "; it must be ", types);
  }
  const size_t routed = routed_bytes(layer.experts, tokens, layer.routing.top_k, out,
                                     layer.shared ? &*layer.shared : nullptr);
  const TensorView x_of_any_strides = {
      .dtype = x_type, .device = up.device, .rank = 2, .shape = {tokens, up.spec.in_features}};
  return workspace_bytes(layer, x_of_any_strides, router, routed);
}

void run_layer(const TensorView& out, const TensorView& x, const Layer& layer,
               const LayerOptions& options, const Resources& resources) {
  const ExpertsOptions rest = {.expert_map = options.expert_map, .addend = options.addend};
  check_and_run(out, layer, {.x = x, .logits = options.logits, .options = rest}, resources);
}

void run_moe(const TensorView& out, const TensorView& x, const TensorView& logits,
             const RouteOptions& routing, const Experts& experts, const ExpertsOptions& options,
             const Resources& resources) {
  if (!logits.present()) fail("logits is missing; pass a float tensor [tokens, experts]");
  check_and_run(out, {.routing = routing, .experts = experts},
                {.x = x, .logits = logits, .options = options}, resources);
}

void run_experts(const TensorView& out, const TensorView& x, const TensorView& ids,
                 const TensorView& weights, const Experts& experts, const ExpertsOptions& options,
                 const Resources& resources) {
  if (!ids.present()) fail("ids is missing; pass an int32 or int64 tensor [tokens, top_k]");
  check_and_run(out, {.experts = experts},
                {.x = x, .ids = ids, .weights = weights, .options = options}, resources);
}

}  // namespace turnout
