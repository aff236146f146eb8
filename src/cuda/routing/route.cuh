// One warp routes one token.
#pragma once

#include <cmath>

#include "cuda/common/device.cuh"
#include "cuda/routing/route.h"

namespace turnout::cuda {

/// The expert of `id` after the expert map, or -1 if the route is skipped.
template <class Params>
TURNOUT_DEVICE int local_expert(const Params& job, int64_t id) {
  const int routed = job.experts - (job.route.has_shared ? 1 : 0);
  if (job.route.has_shared && id == job.route.experts) return routed;
  if (job.expert_map.present()) {
    id = id >= 0 && id < job.expert_map_size ? job.expert_map.integer(id, 0) : -1;
  }
  return id >= 0 && id < routed ? static_cast<int>(id) : -1;
}

/// A whole warp. Asks L2 for a token's first 1,024 logits.
TURNOUT_DEVICE void prefetch_logits(const RouteParams& params, int64_t token) {
  const int expert = static_cast<int>(threadIdx.x % 32) * 32;
  if (expert < params.experts) ptx::prefetch_line(params.logits.address(token, expert));
}

/// A whole warp. The same for the bias.
TURNOUT_DEVICE void prefetch_bias(const RouteParams& params) {
  const int expert = static_cast<int>(threadIdx.x % 32) * 32;
  if (params.bias.present() && expert < params.experts)
    ptx::prefetch_line(params.bias.address(expert, 0));
}

/// A lane loads `Held` logits at once.
template <int Held = 16>
class Router {
 public:
  /// `keys` is this warp's own shared memory.
  TURNOUT_DEVICE Router(const RouteParams& params, uint32_t* keys, int64_t token)
      : params_(params),
        keys_(keys),
        token_(token),
        lane_(static_cast<int>(threadIdx.x % 32)),
        gate_logit_(params.gate_logits != nullptr ? params.gate_logits[token] : 0.0F) {}

  /// A lane's experts: those of slots `lane` and `lane + 32`.
  struct Choice {
    int experts[2];
  };

  TURNOUT_DEVICE Choice choose() {
    rank_experts();
    if (params_.groups > 1) drop_groups();
    Choice choice = {{take_untied(), -1}};
    const uint32_t open = ptx::ballot(choice.experts[0] < 0 && lane_ < params_.top_k);
    if (open != 0 || params_.top_k > 32) take_rest(choice, open);
    return choice;
  }

  TURNOUT_DEVICE tile::FloatPair weigh(const Choice& choice) const {
    float scores[2] = {};
#pragma unroll 1
    for (int slot = lane_; slot < params_.top_k; slot += 32) {
      const float own = score(
          widen_bits(params_.logits.bits(token_, slot < 32 ? choice.experts[0] : choice.experts[1]),
                     params_.logits.dtype));
      scores[0] = slot < 32 ? own : scores[0];
      scores[1] = slot < 32 ? 0.0F : own;
    }
    const float divisor = params_.renormalize ? warp_sum(scores[0] + scores[1]) + 1e-20F : 1.0F;
    return {scores[0] / divisor * params_.scale,
            params_.top_k > 32 ? scores[1] / divisor * params_.scale : 0.0F};
  }

  TURNOUT_DEVICE float shared_weight() const {
    if (params_.gate_logits == nullptr) return 1.0F;
    return gate_logit_ != gate_logit_ ? 0.0F : logistic(gate_logit_);
  }

  /// Writes row `row` of int32 `ids` and float32 `weights`.
  TURNOUT_DEVICE void run(const Matrix& ids, const Matrix& weights, int64_t row) {
    const Choice choice = choose();
    const tile::FloatPair shares = weigh(choice);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (lane_ + 32 * i >= params_.top_k) break;
      ids.at<int32_t>(row, lane_ + 32 * i) = choice.experts[i];
      weights.at<float>(row, lane_ + 32 * i) = i == 0 ? shares.low : shares.high;
    }
    if (params_.has_shared && lane_ == 0) {
      ids.at<int32_t>(row, params_.top_k) = params_.experts;
      weights.at<float>(row, params_.top_k) = shared_weight();
    }
    ptx::warp_sync();  // The next token reuses the keys.
  }

 private:
  // Keys are floats in a form whose unsigned order is the ranking, with two more below them all.
  static constexpr uint32_t taken = 0;
  static constexpr uint32_t not_a_number = 1;
  static constexpr uint32_t spent = ~0U;  ///< Above them all.

  /// Free of branches. The sum makes -0 tie with 0. The maximum gives every NaN the greatest bits,
  /// which then wrap around to `not_a_number`.
  static TURNOUT_DEVICE uint32_t encode(float value) {
    const int bits = __float_as_int(ptx::max_nan(value + 0.0F, -INFINITY));
    return (static_cast<uint32_t>(bits) ^ (static_cast<uint32_t>(bits >> 31) | 0x80000000)) + 2;
  }

  static TURNOUT_DEVICE float decode(uint32_t key) {
    key -= 2;
    return __uint_as_float(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key);
  }

  TURNOUT_DEVICE float warp_sum(float value) const {
#pragma unroll
    for (int bit = 16; bit > 0; bit /= 2) value += ptx::shuffle(value, lane_ ^ bit);
    return value;
  }

  static TURNOUT_DEVICE float logistic(float logit) {
    return ptx::reciprocal_approx(1.0F + ptx::exp2_approx(logit * -1.4426950408889634F));
  }

  TURNOUT_DEVICE float score(float logit) const {
    if (logit != logit) return 0.0F;
    switch (params_.scoring) {
      case Scoring::softmax: return (logit == largest_ ? 1.0F : expf(logit - largest_)) * share_;
      case Scoring::sigmoid: return logistic(logit);
      default: return sqrtf(logit > 20.0F ? logit : log1pf(expf(logit)));
    }
  }

  /// Lane l owns the keys l, l + 32, ..., so it needs no barrier to read them again.
  TURNOUT_DEVICE void rank_experts() {
    const int experts = params_.experts;
    const bool is_sigmoid = params_.scoring == Scoring::sigmoid;
    uint32_t largest = taken;
#pragma unroll 1
    for (int first = 0; first < experts; first += Held * 32) {
      float logits[Held];
      float bias[Held] = {};
      load(logits, params_.logits, params_.logits.index(token_, 0), params_.logits.column_stride,
           first);
      if (is_sigmoid) {
        if (params_.bias.present()) load(bias, params_.bias, 0, params_.bias.row_stride, first);
        for_held(first, [&](int i) TURNOUT_INLINED { logits[i] = logistic(logits[i]) + bias[i]; });
      }
      for_held(first, [&](int i) TURNOUT_INLINED {
        const int expert = first + 32 * i + lane_;
        keys_[expert] = encode(logits[i]) & static_cast<uint32_t>((expert - experts) >> 31);
        largest = max(largest, keys_[expert]);
      });
    }
    if (is_sigmoid) return;
    if (params_.scoring == Scoring::softmax) {
      largest_ = decode(ptx::warp_max(largest));
      const bool by_logit = !params_.bias.present() && params_.groups == 1;
      // Renormalizing divides the softmax's denominator out again.
      if (by_logit && params_.renormalize) return;
      float sum = 0.0F;
#pragma unroll 1
      for (int expert = lane_; expert < experts; expert += 32) sum += score(decode(keys_[expert]));
      share_ = 1.0F / warp_sum(sum);
      if (by_logit) return;
    }
    const auto bias_of = [&](int expert) TURNOUT_INLINED {
      return params_.bias.present() && expert < experts ? params_.bias.real(expert, 0) : 0.0F;
    };
    float next = bias_of(lane_);
#pragma unroll 1
    for (int expert = lane_; expert < experts; expert += 32) {
      const float bias = next;
      next = bias_of(expert + 32);
      uint32_t& key = keys_[expert];
      if (key != not_a_number) key = encode(score(decode(key)) + bias);
    }
  }

  /// Calls `function(i)` for the values that a lane holds from expert `first` on, four at a time.
  template <class Function>
  TURNOUT_DEVICE void for_held(int first, Function function) const {
#pragma unroll
    for (int i = 0; i < Held; ++i) {
      if (i % 4 == 0 && i > 0 && first + 32 * i >= params_.experts) break;
      function(i);
    }
  }

  /// Experts `first + lane`, `first + lane + 32`, ..., with all loads in flight together.
  TURNOUT_DEVICE void load(float (&values)[Held], const Matrix& from, int64_t start, int64_t stride,
                           int first) const {
    const int left = params_.experts - first - lane_;
    start += (first + lane_) * stride;
    if (from.dtype == DType::float32 && stride == 1) {
      const float* own = static_cast<const float*>(from.data) + start;
      return for_held(
          first, [&](int i) TURNOUT_INLINED { values[i] = 32 * i < left ? own[32 * i] : 0.0F; });
    }
    uint32_t words[Held] = {};
    const bool is_wide = from.dtype == DType::float32;
    const auto* own = static_cast<const uint16_t*>(from.data) + start * (is_wide ? 2 : 1);
    for_held(first, [&](int i) TURNOUT_INLINED {
      if (32 * i < left) words[i] = is_wide ? *reinterpret_cast<const uint32_t*>(own) : *own;
      own += stride * (is_wide ? 64 : 32);
    });
    for_held(first, [&](int i) TURNOUT_INLINED { values[i] = widen_bits(words[i], from.dtype); });
  }

  /// With few groups, several lanes share each. All of a warp's loads go to different banks where
  /// groups are runs of 32, because each group starts at another member.
  TURNOUT_DEVICE void drop_groups() const {
    const int size = params_.group_size;
    const int shift = max(__clz(params_.groups - 1) - 27, 0);
    const int lanes = 1 << shift;
    uint32_t* group_keys = keys_ + params_.padded_experts();
    const auto for_members = [&](int group, auto visit) TURNOUT_INLINED {
      const int start = (lane_ & -lanes) < size ? lane_ & -lanes : 0;
#pragma unroll 4
      for (int i = lane_ & (lanes - 1); i < size; i += lanes) {
        visit(keys_[group * size + (start + i < size ? start + i : start + i - size)]);
      }
    };
    ptx::warp_sync();
#pragma unroll 1
    for (int first = 0; first < params_.groups; first += 32) {
      const int group = first + (lane_ >> shift);
      uint32_t best = taken;
      uint32_t second = taken;
      const auto meet = [&](uint32_t key) TURNOUT_INLINED {
        second = max(second, min(best, key));
        best = max(best, key);
      };
      if (group < params_.groups) for_members(group, meet);
#pragma unroll 1
      for (int bit = 1; bit < lanes; bit *= 2) {
        const uint32_t other_best = ptx::shuffle(best, lane_ ^ bit);
        second = max(second, ptx::shuffle(second, lane_ ^ bit));
        meet(other_best);
      }
      if (group < params_.groups && (lane_ & (lanes - 1)) == 0) {
        group_keys[group] =
            params_.best_two && size > 1 ? encode(decode(best) + decode(second)) : best;
      }
    }
    ptx::warp_sync();
#pragma unroll 1
    for (int group = lane_ >> shift; group < params_.groups; group += 32) {
      const uint32_t own = group_keys[group];
      int better = 0;
#pragma unroll 4
      for (int other = 0; other < params_.groups; ++other)
        better += group_keys[other] >= own + (other < group ? 0 : 1) ? 1 : 0;
      if (better < params_.top_groups) continue;
      for_members(group, [](uint32_t& key) TURNOUT_INLINED { key = taken; });
    }
    ptx::warp_sync();
  }

  /// The expert of slot `lane`, or -1 if its key has a tie, or comes after a lane has run out. Only
  /// keys take part in the rounds, so each waits for just one reduction.
  TURNOUT_DEVICE int take_untied() const {
    uint32_t best[4] = {};  // This lane's, in order.
    for_keys(lane_, [&](uint32_t key, int) TURNOUT_INLINED {
#pragma unroll
      for (uint32_t& held : best) {
        const uint32_t lesser = min(held, key);
        held = max(held, key);
        key = lesser;
      }
    });
    uint32_t chosen = spent;
    uint32_t owners = 1;
#pragma unroll 2
    for (int round = 0, slot = 0; round < params_.top_k; ++round) {
      const uint32_t largest = ptx::warp_max(best[0]);
      const bool leads = best[0] == largest;
      const uint32_t leaders = ptx::ballot(leads);
#pragma unroll
      for (int i = 0; i < 4; ++i) best[i] = leads ? (i < 3 ? best[(i + 1) % 4] : spent) : best[i];
      chosen = slot == lane_ ? largest : chosen;
      owners = slot == lane_ ? leaders : owners;
      slot += __popc(leaders);
    }
    ptx::warp_sync();
    int matches = 0;
    int found = 0;
    for_keys(__ffs(owners) - 1, [&](uint32_t key, int expert) TURNOUT_INLINED {
      matches += key == chosen ? 1 : 0;
      found = key == chosen ? expert : found;
    });
    return matches == 1 && __popc(owners) == 1 && lane_ < params_.top_k ? found : -1;
  }

  /// Fills the `open` slots, and those from 32 on. Of equal keys, the lower expert's wins.
  TURNOUT_DEVICE void take_rest(Choice& choice, uint32_t open) const {
    ptx::warp_sync();
    if (choice.experts[0] >= 0) keys_[choice.experts[0]] = taken;
    ptx::warp_sync();
#pragma unroll 1
    for (int slot = 0; slot < params_.top_k; ++slot) {
      if (slot < 32 && (open >> slot & 1) == 0) continue;
      uint32_t best = taken;
      int where = 0;
      for_keys(lane_, [&](uint32_t key, int expert) TURNOUT_INLINED {
        where = key > best ? expert : where;
        best = max(best, key);
      });
      const int winner = static_cast<int>(ptx::warp_min(best == ptx::warp_max(best) ? where : ~0U));
      if (winner % 32 == lane_) keys_[winner] = taken;
      if (slot == lane_) choice.experts[0] = winner;
      if (slot == lane_ + 32) choice.experts[1] = winner;
    }
  }

  /// Calls `visit(key, expert)` for those that `lane` owns.
  template <class Visit>
  TURNOUT_DEVICE void for_keys(int lane, Visit visit) const {
#pragma unroll 1
    for (int first = 0; first < params_.experts; first += 4 * 32) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(keys_[first + 32 * i + lane], first + 32 * i + lane);
    }
  }

  const RouteParams& params_;
  uint32_t* keys_;
  int64_t token_;
  int lane_;
  float gate_logit_;
  float largest_ = 0.0F;
  float share_ = 1.0F;
};

}  // namespace turnout::cuda
