// Routing on the GPU. The plan's first kernel can do it too, which saves a launch.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/common/matrix.h"
#include "turnout/route.h"

namespace turnout::cuda {

struct RouteParams {
  Matrix logits = {};
  Matrix bias = {};
  int32_t experts = 0;
  int32_t top_k = 0;
  int32_t groups = 1;
  int32_t group_size = 0;
  int32_t top_groups = 1;
  Scoring scoring = Scoring::softmax;
  bool renormalize = true;
  bool best_two = false;
  float scale = 1.0F;
  /// Whether each token gets one more route, to the shared expert. Its id is `experts`, and its
  /// weight is the sigmoid of the token's gate logit, if there are any, or else 1.
  bool has_shared = false;
  const float* gate_logits = nullptr;

  /// A routing warp's shared memory has a key for each of these, and then one for each group.
  TURNOUT_HOST_DEVICE int padded_experts() const { return round_up(experts, 4 * 32); }
  TURNOUT_HOST_DEVICE int key_count() const { return padded_experts() + groups; }
};

RouteParams route_params(const TensorView& logits, const RouteOptions& options);

void route(const Matrix& ids, const Matrix& weights, const RouteParams& routing, int64_t tokens,
           cudaStream_t stream);

}  // namespace turnout::cuda
