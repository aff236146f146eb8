// A whole MoE layer, from hidden states to hidden states: router, routed experts and shared expert.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "turnout/experts.h"
#include "turnout/export.h"
#include "turnout/route.h"
#include "turnout/tensor.h"
#include "turnout/weight.h"

namespace turnout {

/// Plain data that points into the caller's memory, all on one device. For hidden size H:
///
///     y = experts(x, route(x * router^T + router_bias)) + sigmoid(x * shared_gate^T) * shared(x)
///
/// Logits are float32. The shared expert's output is narrowed to the type of x, and added last.
struct Layer {
  /// [1, E, H], or [1, global experts, H] for calls with an expert map. Without it, each call
  /// passes its logits, unless there is only one expert and the scoring is softmax.
  std::optional<PackedWeight> router = {};
  TensorView router_bias = {};  ///< float [E]
  RouteOptions routing = {};
  Experts experts = {};
  std::optional<Experts> shared = {};            ///< One expert, which every token visits.
  std::optional<PackedWeight> shared_gate = {};  ///< [1, 1, H]. Without it, the factor is 1.
};

struct LayerOptions {
  TensorView logits = {};      ///< float [T, E], in place of the router's.
  TensorView expert_map = {};  ///< As in ExpertsOptions.
  TensorView addend = {};      ///< As in ExpertsOptions, for a layer without `shared`.
};

/// The workspace of `run_layer` for up to `tokens` tokens. `out_type` defaults to `x_type`.
TURNOUT_API size_t layer_workspace_bytes(const Layer& layer, int64_t tokens, DType x_type,
                                         std::optional<DType> out_type = {});

/// `out` and `x` are [T, H] and have the same float type; `out` may be `x` itself, and on the CPU
/// it may be float32. Every argument is checked before the first kernel is launched.
TURNOUT_API void run_layer(const TensorView& out, const TensorView& x, const Layer& layer,
                           const LayerOptions& options, const Resources& resources);

}  // namespace turnout
