// A call of the routed experts, with what the GPU joins to it.
#pragma once

#include "core/backend.h"
#include "cuda/routing/plan.h"

namespace turnout::cuda {

struct FusedCall : LayerCall {
  /// Each token's route to it takes one more slot. The call has logits.
  const Experts* shared = nullptr;
  /// It differs from the routed experts only in its values, and runs as one more of them. Otherwise
  /// only the decode kernel may take the call.
  bool shared_is_alike = false;
  const float* gate_logits = nullptr;  ///< [token]
  /// The previous launch is the router's kernel, which writes nothing but logits.
  bool follows_router = false;
  /// The call is a shared expert's own: every token takes the one expert, so no plan is needed.
  bool is_dense = false;
  /// With a `control`, the call's tokens are an inbox. `out` then has a row for each of this rank's
  /// own routes, and nothing is summed.
  Senders senders = {};
  int64_t expected_rows = 0;  ///< Of the inbox's routes.

  int32_t slots() const { return routing.top_k + (shared != nullptr ? 1 : 0); }
  int32_t all_experts() const {
    return static_cast<int32_t>(experts.up.spec.experts) + (shared != nullptr ? 1 : 0);
  }
  const PackedWeight* shared_up() const { return shared_is_alike ? &shared->up : nullptr; }
  const PackedWeight* shared_down() const { return shared_is_alike ? &shared->down : nullptr; }

  RouteParams route() const {
    if (!logits.present()) return {};
    RouteParams params = route_params(logits, routing);
    params.has_shared = shared != nullptr;
    params.gate_logits = gate_logits;
    return params;
  }
};

/// With a fixed scale for each expert, a token is quantized once for each of its routes.
inline bool quantizes_by_route(const Experts& experts) {
  const TensorView& scales = experts.up_static_scales;
  return scales.present() && scales.shape[0] > 1 && scales.strides[0] != 0;
}

}  // namespace turnout::cuda
