#include <algorithm>

#include "cuda/common/runtime.h"
#include "cuda/routing/route.cuh"

namespace turnout::cuda {
namespace {

constexpr int max_warps = 4;

struct Params {
  RouteParams route;
  Matrix ids;
  Matrix weights;
  int64_t tokens;
};

/// Left to choose, which 0 means, ptxas takes too few registers for compute capability 12.
__global__ void __launch_bounds__(max_warps * 32, ptx::has_tma() ? 0 : 8)
    route_tokens(const __grid_constant__ Params params) {
  follow_previous_kernel();
  const int warp = static_cast<int>(threadIdx.x) / tile::warp_threads;
  const int64_t token = int64_t{blockIdx.x} * (blockDim.x / tile::warp_threads) + warp;
  if (token >= params.tokens) return;
  const int first_key = warp * params.route.key_count();
  Router(params.route, reinterpret_cast<uint32_t*>(ptx::shared_memory()) + first_key, token)
      .run(params.ids, params.weights, token);
}

}  // namespace

RouteParams route_params(const TensorView& logits, const RouteOptions& options) {
  return {.logits = matrix_of(logits),
          .bias = matrix_of(options.bias),
          .experts = static_cast<int32_t>(logits.shape[1]),
          .top_k = options.top_k,
          .groups = options.num_groups,
          .group_size = static_cast<int32_t>(logits.shape[1] / options.num_groups),
          .top_groups = options.top_groups,
          .scoring = options.scoring,
          .renormalize = options.renormalize,
          .best_two = options.group_score == GroupScore::best_two,
          .scale = options.scale};
}

void route(const Matrix& ids, const Matrix& weights, const RouteParams& routing, int64_t tokens,
           cudaStream_t stream) {
  const Params params = {routing, ids, weights, tokens};
  const int warps = std::min(max_warps, least_cta_shared_bytes / (routing.key_count() * 4));
  launch(route_tokens,
         {.ctas = ceil_div<int64_t>(params.tokens, warps),
          .threads = warps * tile::warp_threads,
          .shared_bytes = warps * params.route.key_count() * 4,
          .pdl = true},
         params, stream);
}

}  // namespace turnout::cuda
