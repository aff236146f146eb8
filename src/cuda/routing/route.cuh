// One warp routes one token.
#pragma once

#include "cuda/common/device.cuh"
#include "cuda/routing/route.h"

namespace turnout::cuda {

/// The expert of `id` after the expert map, or -1 if the route is skipped.
template <class Params>
TURNOUT_DEVICE int local_expert(const Params& job, int64_t id) {
  if (job.expert_map.present()) {
    id = id >= 0 && id < job.expert_map_size ? job.expert_map.integer(id, 0) : -1;
  }
  return id >= 0 && id < job.experts ? static_cast<int>(id) : -1;
}

/// A whole warp. Asks L2 for a token's first 1,024 logits.
TURNOUT_DEVICE void prefetch_logits(const RouteParams& params, int64_t token) {
  const Matrix& logits = params.logits;
  const int expert = static_cast<int>(threadIdx.x % 32) * 32;
  if (expert >= params.experts) return;
  ptx::prefetch_line(static_cast<const uint8_t*>(logits.data) +
                     logits.index(token, expert) * element_bytes(logits.dtype));
}

class Router {
 public:
  /// `keys` is this warp's own shared memory.
  TURNOUT_DEVICE Router(const RouteParams& params, uint32_t* keys, int64_t token)
      : params_(params), keys_(keys), token_(token), lane_(static_cast<int>(threadIdx.x % 32)) {}

  /// A lane's experts: those of slots `lane` and `lane + 32`.
  struct Choice {
    int experts[2];
  };

  TURNOUT_DEVICE Choice choose() {
    rank_experts();
    if (params_.groups > 1) drop_groups();
    Choice choice = {};
    take_best(keys_, params_.experts, params_.top_k, [&](int slot, int expert) {
      if (slot == lane_) choice.experts[0] = expert;
      if (slot == lane_ + 32) choice.experts[1] = expert;
    });
    return choice;
  }

  TURNOUT_DEVICE tile::FloatPair weigh(const Choice& choice) const {
    float scores[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (lane_ + 32 * i < params_.top_k)
        scores[i] = score(params_.logits.real(token_, choice.experts[i]));
    }
    const float divisor = params_.renormalize ? warp_sum(scores[0] + scores[1]) + 1e-20F : 1.0F;
    return {scores[0] / divisor * params_.scale,
            params_.top_k > 32 ? scores[1] / divisor * params_.scale : 0.0F};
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
    ptx::warp_sync();  // The next token reuses the keys.
  }

 private:
  // Keys are floats in a form whose unsigned order is the ranking, with two more below them all.
  static constexpr uint32_t taken = 0;
  static constexpr uint32_t not_a_number = 1;
  static constexpr uint32_t unknown = 0xFFFFFFFF;  ///< Above them all.

  static TURNOUT_DEVICE uint32_t encode(float value) {
    if (value != value) return not_a_number;
    const uint32_t bits = __float_as_uint(value + 0.0F);  // -0 ties with 0.
    return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
  }

  static TURNOUT_DEVICE float decode(uint32_t key) {
    return __uint_as_float(key >> 31 != 0 ? key & 0x7FFFFFFF : ~key);
  }

  TURNOUT_DEVICE float warp_sum(float value) const {
#pragma unroll
    for (int bit = 16; bit > 0; bit /= 2) value += ptx::shuffle(value, lane_ ^ bit);
    return value;
  }

  TURNOUT_DEVICE float score(float logit) const {
    if (logit != logit) return 0.0F;
    switch (params_.scoring) {
      case Scoring::softmax: return (logit == largest_ ? 1.0F : expf(logit - largest_)) * share_;
      case Scoring::sigmoid: return 1.0F / (1.0F + expf(-logit));
      default: return sqrtf(logit > 20.0F ? logit : log1pf(expf(logit)));
    }
  }

  /// Lane l owns the keys l, l + 32, ..., so it needs no barrier to read them again.
  TURNOUT_DEVICE void rank_experts() {
    const int experts = params_.experts;
    uint32_t largest = taken;
    for (int first = lane_; first < experts; first += 8 * 32) {
      float logits[8];
      load_eight(logits, params_.logits, params_.logits.index(token_, 0),
                 params_.logits.column_stride, first);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (first + 32 * i >= experts) break;
        keys_[first + 32 * i] = encode(logits[i]);
        largest = max(largest, encode(logits[i]));
      }
    }
    if (params_.scoring == Scoring::softmax) {
      largest_ = decode(ptx::warp_max(largest));
      const bool by_logit = !params_.bias.present() && params_.groups == 1;
      // Renormalizing divides the softmax's denominator out again.
      if (by_logit && params_.renormalize) return;
      float sum = 0.0F;
      for (int expert = lane_; expert < experts; expert += 32) sum += score(decode(keys_[expert]));
      share_ = 1.0F / warp_sum(sum);
      if (by_logit) return;
    }
    for (int first = lane_; first < experts; first += 8 * 32) {
      float bias[8] = {};
      if (params_.bias.present()) load_eight(bias, params_.bias, 0, params_.bias.row_stride, first);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (first + 32 * i >= experts) break;
        uint32_t& key = keys_[first + 32 * i];
        if (key != not_a_number) key = encode(score(decode(key)) + bias[i]);
      }
    }
  }

  /// Experts `first`, `first + 32`, ..., with all loads in flight together.
  TURNOUT_DEVICE void load_eight(float (&values)[8], const Matrix& from, int64_t start,
                                 int64_t stride, int first) const {
    const auto index = [&](int i) {
      return start + min(first + 32 * i, params_.experts - 1) * stride;
    };
    if (from.dtype == DType::float32) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = static_cast<const float*>(from.data)[index(i)];
      return;
    }
    uint16_t codes[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i] = static_cast<const uint16_t*>(from.data)[index(i)];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = from.dtype == DType::bfloat16 ? bf16_to_float(codes[i]) : fp16_to_float(codes[i]);
    }
  }

  TURNOUT_DEVICE void drop_groups() const {
    const int size = params_.experts / params_.groups;
    uint32_t* group_keys = keys_ + params_.experts;
    ptx::warp_sync();
    for (int group = lane_; group < params_.groups; group += 32) {
      uint32_t best = taken;
      uint32_t second = taken;
      // Each lane starts at a different member, to avoid bank conflicts.
      for (int i = 0, member = lane_ % size; i < size; ++i) {
        const uint32_t key = keys_[group * size + member];
        second = max(second, min(best, key));
        best = max(best, key);
        member = member + 1 == size ? 0 : member + 1;
      }
      group_keys[group] =
          params_.best_two && size > 1 ? encode(decode(best) + decode(second)) : best;
    }
    take_best(group_keys, params_.groups, params_.top_groups, [](int, int) {});
    ptx::warp_sync();
    for (int expert = lane_; expert < params_.experts; expert += 32) {
      if (group_keys[expert / size] != taken) keys_[expert] = taken;
    }
  }

  /// A lane's two best keys, and where they are.
  struct Leaders {
    uint32_t key[2] = {taken, taken};
    uint32_t where[2] = {};
  };

  TURNOUT_DEVICE Leaders find_leaders(const uint32_t* keys, int count) const {
    Leaders best;
#pragma unroll 1
    for (int first = lane_; first < count; first += 4 * 32) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t where = first + 32 * i;
        const uint32_t key = first + 32 * i < count ? keys[where] : taken;
        best.where[1] =
            key > best.key[0] ? best.where[0] : (key > best.key[1] ? where : best.where[1]);
        best.where[0] = key > best.key[0] ? where : best.where[0];
        best.key[1] = max(best.key[1], min(best.key[0], key));
        best.key[0] = max(best.key[0], key);
      }
    }
    return best;
  }

  /// Marks the `wanted` best keys as taken, and reports each to every lane, best first. The keys
  /// are searched again only once a lane has given up both its leaders.
  template <class Report>
  TURNOUT_DEVICE void take_best(uint32_t* keys, int count, int wanted, Report report) const {
#pragma unroll 1
    for (int slot = 0; slot < wanted;) {
      Leaders best = find_leaders(keys, count);
#pragma unroll 1
      for (; slot < wanted; ++slot) {
        const uint32_t overall = ptx::warp_max(best.key[0]);
        if (overall == unknown) break;
        const uint32_t winner = ptx::warp_min(best.key[0] == overall ? best.where[0] : 0xFFFFFFFF);
        if (static_cast<int>(winner % 32) == lane_) {
          keys[winner] = taken;
          best = {{best.key[1], unknown}, {best.where[1], 0}};
        }
        report(slot, static_cast<int>(winner));
      }
    }
  }

  const RouteParams& params_;
  uint32_t* keys_;
  int64_t token_;
  int lane_;
  float largest_ = 0.0F;
  float share_ = 1.0F;
};

}  // namespace turnout::cuda
