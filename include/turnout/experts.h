// The routed experts: pack the routes, run both projections of each expert, combine. layer.h adds
// the router and the shared expert.
#pragma once

#include <cstddef>
#include <cstdint>

#include "turnout/activation.h"
#include "turnout/export.h"
#include "turnout/route.h"
#include "turnout/tensor.h"
#include "turnout/weight.h"

namespace turnout {

/// E experts of hidden size H and inner size I. Both weights have the same `compute`.
struct Experts {
  PackedWeight up = {};    ///< [E, I, H], with the gate if there is one.
  PackedWeight down = {};  ///< [E, H, I]
  Activation activation = {};
  TensorView up_bias = {};    ///< float [E, I]
  TensorView gate_bias = {};  ///< float [E, I]
  TensorView down_bias = {};  ///< float [E, H]
  /// 8-bit compute, not fp8_block: float32 [E], fixed scales for each projection's input.
  TensorView up_static_scales = {};
  TensorView down_static_scales = {};
  bool weights_on_input = false;  ///< Route weights multiply an expert's input, not its output.
};

struct ExpertsOptions {
  /// int32 or int64 [global experts]: the local index of each id, or anything outside [0, E).
  TensorView expert_map = {};
  /// float [T, H], added in FP32 after the last route: a shared expert's output, say.
  TensorView addend = {};
  TensorView x_scales = {};  ///< As in LinearOptions.
};

/// The workspace of `run_experts` and `run_moe`. `dtype` is the type of `out`.
TURNOUT_API size_t experts_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k,
                                           DType dtype);

/// out[t] = sum over j of weights[t, j] * expert[ids[t, j]](x[t]), summed in slot order in FP32; a
/// GPU first rounds each term to 16 bits. A token's output does not depend on its batch.
/// `out` and `x` are [T, H] and have the same float type, unless `x` is already quantized; `out`
/// may be `x` itself, and on the CPU it may be float32. `ids` is int32 or int64 [T, k] and
/// `weights` float [T, k]. An id outside [0, E), before or after the map, adds exactly zero.
TURNOUT_API void run_experts(const TensorView& out, const TensorView& x, const TensorView& ids,
                             const TensorView& weights, const Experts& experts,
                             const ExpertsOptions& options, const Resources& resources);

/// `route` and then `run_experts`, with the same bits and fewer launches. `logits` is float
/// [T, E], or [T, global experts] with an expert map.
TURNOUT_API void run_moe(const TensorView& out, const TensorView& x, const TensorView& logits,
                         const RouteOptions& routing, const Experts& experts,
                         const ExpertsOptions& options, const Resources& resources);

}  // namespace turnout
