// From router logits to the experts that each token visits.
#pragma once

#include <cstdint>

#include "turnout/export.h"
#include "turnout/tensor.h"

namespace turnout {

enum class Scoring : int32_t { softmax, sigmoid, sqrt_softplus };

/// How a group of experts is ranked against the others.
enum class GroupScore : int32_t {
  automatic,  ///< `best_two` with a bias (DeepSeek V3), `best` without (DeepSeek V2).
  best,       ///< Its best key.
  best_two,   ///< The sum of its two best keys; its only key if the group has one expert.
};

/// All arithmetic is in FP32. Experts are ranked by their key, score + bias; for softmax with no
/// bias and one group the key is the logit itself. A tie goes to the lower id. A NaN logit scores
/// zero and, like a NaN key, ranks last. In a softmax, logits equal to an infinite maximum share
/// the weight evenly.
struct RouteOptions {
  int32_t top_k = 1;
  Scoring scoring = Scoring::softmax;
  bool renormalize = true;  ///< Divide the chosen scores by their sum plus 1e-20.
  TensorView bias = {};     ///< float [E]. It moves the choice, never the weights.
  int32_t num_groups = 1;   ///< Equal runs of consecutive experts.
  int32_t top_groups = 1;   ///< Experts are chosen from this many of the best groups.
  float scale = 1.0F;       ///< Multiplies the weights last.
  GroupScore group_score = GroupScore::automatic;
};

/// Writes `ids`, int32 [T, top_k], distinct and best first, and `weights`, float32 [T, top_k], from
/// `logits`, float [T, E]. Needs no workspace.
TURNOUT_API void route(const TensorView& ids, const TensorView& weights, const TensorView& logits,
                       const RouteOptions& options, const Resources& resources = {});

}  // namespace turnout
