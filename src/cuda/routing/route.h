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
  int32_t top_groups = 1;
  Scoring scoring = Scoring::softmax;
  bool renormalize = true;
  bool best_two = false;
  float scale = 1.0F;

  /// The shared memory of one routing warp.
  TURNOUT_HOST_DEVICE int key_count() const { return experts + groups; }
};

RouteParams route_params(const TensorView& logits, const RouteOptions& options);

void route(const TensorView& ids, const TensorView& weights, const TensorView& logits,
           const RouteOptions& options, cudaStream_t stream);

}  // namespace turnout::cuda
