// Chooses each token's experts by the rules of turnout/route.h, and sorts the routes.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>

#include "core/limits.h"
#include "core/numbers.h"
#include "cpu/backend.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace turnout::cpu {
namespace {

/// Larger is better. The high half orders the keys, and the low half is the inverted index, so that
/// a tie goes to the lower index.
using Rank = uint64_t;

Rank rank_of(float key, int index) {
  const uint32_t bits = float_to_bits(key + 0.0F);  // -0 ties with 0.
  const uint32_t ordered = bits ^ (bits >> 31 != 0 ? 0xFFFFFFFFU : 0x80000000U);
  return Rank{std::isnan(key) ? 0 : ordered} << 32 | ~static_cast<uint32_t>(index);
}

int index_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

/// The best `count` ranks offered so far, best first.
class Best {
 public:
  explicit Best(int count) : count_(count) { std::fill_n(ranks_, count, 0); }

  void offer(const float* keys, int first, int end) {
    for (int index = first; index < end; ++index) {
      const Rank rank = rank_of(keys[index], index);
      if (rank < ranks_[count_ - 1]) continue;
      int place = count_ - 1;
      for (; place > 0 && ranks_[place - 1] < rank; --place) ranks_[place] = ranks_[place - 1];
      ranks_[place] = rank;
    }
  }

  int operator[](int place) const { return index_of(ranks_[place]); }

 private:
  int count_;
  Rank ranks_[limits::top_k];
};

/// `largest` is the row's largest logit. A softmax score is not yet divided by the row's sum.
float raw_score(Scoring scoring, float logit, float largest) {
  if (std::isnan(logit)) return 0.0F;
  switch (scoring) {
    case Scoring::softmax: return logit == largest ? 1.0F : std::exp(logit - largest);
    case Scoring::sigmoid: return 1.0F / (1.0F + std::exp(-logit));
    default: return std::sqrt(std::max(logit, 0.0F) + std::log1p(std::exp(-std::fabs(logit))));
  }
}

void offer_best_groups(Best& best, const float* keys, int experts, const RouteOptions& options) {
  const int size = experts / options.num_groups;
  const bool sum_two = options.group_score == GroupScore::best_two && size > 1;
  Rank groups[limits::experts];
  for (int group = 0; group < options.num_groups; ++group) {
    Best members(sum_two ? 2 : 1);
    members.offer(keys, group * size, (group + 1) * size);
    groups[group] = rank_of(keys[members[0]] + (sum_two ? keys[members[1]] : 0.0F), group);
  }
  std::partial_sort(groups, groups + options.top_groups, groups + options.num_groups,
                    std::greater<>());
  for (int place = 0; place < options.top_groups; ++place) {
    const int group = index_of(groups[place]);
    best.offer(keys, group * size, (group + 1) * size);
  }
}

/// Fills `scores`, and turns `keys` from logits into the keys that rank the experts.
void score_all(float* scores, float* keys, int experts, const RouteOptions& options,
               bool keep_logits) {
  float largest = -std::numeric_limits<float>::infinity();
  for (int e = 0; e < experts; ++e) largest = keys[e] > largest ? keys[e] : largest;
  for (int e = 0; e < experts; ++e) scores[e] = raw_score(options.scoring, keys[e], largest);
  if (options.scoring == Scoring::softmax) {
    float sum = 0.0F;
    for (int e = 0; e < experts; ++e) sum += scores[e];
    for (int e = 0; e < experts && sum > 0.0F; ++e) scores[e] /= sum;
  }
  const TensorView& bias = options.bias;
  for (int e = 0; e < experts && !keep_logits; ++e) {
    if (std::isnan(keys[e])) continue;
    keys[e] = scores[e];
    if (bias.present()) keys[e] += load_float(bias.data, bias.dtype, e * bias.strides[0]);
  }
}

}  // namespace

void route_token(int32_t* ids, float* weights, const TensorView& logits, int64_t token,
                 const RouteOptions& options) {
  const auto experts = static_cast<int>(logits.shape[1]);
  float keys[limits::experts];
  float scores[limits::experts];
  for (int e = 0; e < experts; ++e) {
    keys[e] =
        load_float(logits.data, logits.dtype, token * logits.strides[0] + e * logits.strides[1]);
  }
  const bool by_logit =
      options.scoring == Scoring::softmax && !options.bias.present() && options.num_groups == 1;
  // Renormalizing cancels a softmax's denominator, so then only the chosen experts need scores.
  const bool scores_all = !by_logit || !options.renormalize;
  if (scores_all) score_all(scores, keys, experts, options, by_logit);

  Best best(options.top_k);
  if (options.num_groups == 1) {
    best.offer(keys, 0, experts);
  } else {
    offer_best_groups(best, keys, experts, options);
  }

  float sum = 0.0F;
  for (int slot = 0; slot < options.top_k; ++slot) {
    const int id = ids[slot] = best[slot];
    weights[slot] = scores_all ? scores[id] : raw_score(Scoring::softmax, keys[id], keys[best[0]]);
    sum += weights[slot];
  }
  const float divisor = options.renormalize ? sum + 1e-20F : 1.0F;
  for (int slot = 0; slot < options.top_k; ++slot) {
    weights[slot] = weights[slot] / divisor * options.scale;
  }
}

void CpuBackend::route(const TensorView& ids, const TensorView& weights, const TensorView& logits,
                       const RouteOptions& options, const Resources& resources) const {
  const int64_t tokens = logits.shape[0];
  const int threads = thread_count(resources, 5.0 * static_cast<double>(tokens * logits.shape[1]));
  in_parallel(threads, [&] {
#pragma omp for schedule(static) nowait
    for (int64_t token = 0; token < tokens; ++token) {
      int32_t chosen[limits::top_k];
      float scores[limits::top_k];
      route_token(chosen, scores, logits, token, options);
      for (int slot = 0; slot < options.top_k; ++slot) {
        const auto at = [&](const TensorView& tensor) {
          return token * tensor.strides[0] + slot * tensor.strides[1];
        };
        static_cast<int32_t*>(ids.data)[at(ids)] = chosen[slot];
        static_cast<float*>(weights.data)[at(weights)] = scores[slot];
      }
    }
  });
}

/// A counting sort of the routes. At a few nanoseconds a route, one thread is enough.
void CpuBackend::plan(const Plan& out, const TensorView& ids, int64_t num_experts,
                      const Resources&) const {
  const auto array = [](const TensorView& tensor) { return static_cast<int32_t*>(tensor.data); };
  int32_t* counts = array(out.counts);
  int32_t* offsets = array(out.offsets);
  int32_t* inverse = array(out.inverse);
  const auto tokens = static_cast<int32_t>(ids.shape[0]);
  const auto top_k = static_cast<int32_t>(ids.shape[1]);
  const auto id_of = [&](int32_t token, int32_t slot) {
    const int64_t id = load_integer(ids, token * ids.strides[0] + slot * ids.strides[1]);
    return id >= 0 && id < num_experts ? static_cast<int32_t>(id) : -1;
  };

  // `inverse` first gets each route's rank within its expert.
  std::fill_n(counts, num_experts, 0);
  for (int32_t token = 0, route = 0; token < tokens; ++token) {
    for (int32_t slot = 0; slot < top_k; ++slot, ++route) {
      const int32_t id = id_of(token, slot);
      inverse[route] = id < 0 ? -1 : counts[id]++;
    }
  }
  offsets[0] = 0;
  std::partial_sum(counts, counts + num_experts, offsets + 1);

  for (int32_t token = 0, route = 0; token < tokens; ++token) {
    for (int32_t slot = 0; slot < top_k; ++slot, ++route) {
      const int32_t id = id_of(token, slot);
      if (id < 0) continue;
      const int32_t row = inverse[route] += offsets[id];
      array(out.packed_token)[row] = token;
      array(out.packed_expert)[row] = id;
      array(out.packed_slot)[row] = route;
    }
  }
  for (const TensorView* packed : {&out.packed_token, &out.packed_expert, &out.packed_slot}) {
    std::fill(array(*packed) + offsets[num_experts], array(*packed) + tokens * top_k, -1);
  }
}

/// The layer's last step alone, for route outputs that other processes computed.
}  // namespace turnout::cpu
