// What a back end does for gradients and LoRA. Only the binding calls it, with checked arguments.
//
// Rows are in the order of `plan`, whose int32 arrays these calls take. Rows from `offsets[E]` on
// are not computed. Every matrix of rows is padded: its rows are contiguous, aligned to 16 bytes,
// and followed by memory of their own up to a multiple of `row_padding` elements. Between two steps
// they are float32 on the CPU, and have the type of x on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "core/backend.h"
#include "core/portable.h"

namespace turnout {

inline constexpr int row_padding = 64;
inline constexpr int rank_padding = 16;  ///< Ranks are multiples of it.
inline constexpr int largest_rank = 1024;

/// These calls serve no C++ program, so they take memory as they go. It lasts until they return.
struct Scratch {
  /// Aligned to `workspace_alignment`.
  std::function<void*(size_t)> allocate;
  Device device = {};
  void* stream = nullptr;
  int32_t threads = 0;

  template <class T>
  T* take(int64_t count) const {
    return static_cast<T*>(allocate(static_cast<size_t>(count) * sizeof(T)));
  }
  TensorView vector(DType type, int64_t size) const {
    return {take<std::byte>(size * element_bytes(type)), type, device, 1, {size}, {1}};
  }
  TensorView rows(DType type, int64_t count, int64_t columns) const {
    const int64_t stride = round_up<int64_t>(columns, row_padding);
    return {vector(type, count * stride).data, type, device, 2, {count, columns}, {stride, 1}};
  }
  Resources resources(size_t bytes) const { return {allocate(bytes), bytes, stream, threads}; }
};

/// The packed rows of a gated weight take turns: `run` channels of one projection, then the same
/// channels of the other. Pre-activations have their columns in that order.
struct GateOrder {
  int run = 0;
  bool gate_first = false;

  /// The same bytes as one projection with all those rows.
  PackedWeight as_ungated(PackedWeight weight) const {
    if (weight.gated)
      weight.spec.out_features = 2 * round_up<int64_t>(weight.spec.out_features, run);
    weight.gated = false;
    return weight;
  }
};

/// Row r is `values[gather[r]]`, or without `gather` `values[r]`.
struct GatheredRows {
  TensorView values = {};
  TensorView gather = {};
};

/// out [rows, K] = rows [rows, N] * weight, which is packed, ungated and [E, N, K].
struct TransposedCall {
  TensorView out = {};
  GatheredRows rows = {};
  PackedWeight weight = {};
  TensorView offsets = {};  ///< Absent for one expert that has all rows.
  /// The most that is dequantized at once, unless 128 columns of one expert take more.
  int64_t scratch_bytes = 0;
};

/// The update `b * a` of each expert's matrix. Both have the type of x.
struct Factors {
  TensorView a = {};  ///< [E, rank, K], which is a padded matrix of E * rank rows.
  TensorView b = {};  ///< [E, N, rank], on a GPU without gaps.

  bool present() const { return a.present(); }
};

/// thin = rows * a^T, and target += row_weights * thin * b^T.
struct LowRankCall {
  TensorView target = {};
  TensorView thin = {};  ///< [rows, rank]
  GatheredRows rows = {};
  Factors factors = {};
  TensorView offsets = {};
  TensorView row_experts = {};
  TensorView row_weights = {};  ///< Optional, float32.
};

/// out[e] = thin^T * rows over the rows of expert e: the gradient of a factor.
struct OuterCall {
  TensorView out = {};  ///< float32 [E * rank, N]
  TensorView thin = {};
  GatheredRows rows = {};
  TensorView offsets = {};
};

/// With inner = activation(pre), and g the gradient of inner before the route's weight w:
struct ActivationGradientCall {
  TensorView pre_gradient = {};     ///< w * g * activation'(pre)
  TensorView weighted_inner = {};   ///< w * inner. Optional.
  TensorView weight_gradient = {};  ///< float32 [rows], the sum of g * inner.
  TensorView pre = {};
  TensorView inner_gradient = {};  ///< g
  TensorView row_weights = {};     ///< float32 [rows]
  TensorView offsets = {};
  Activation activation = {};
  bool gated = false;
};

/// Each token's sum of its routes' rows, in slot order.
struct SumCall {
  TensorView out = {};
  TensorView rows = {};
  TensorView inverse = {};  ///< [tokens, top_k], without gaps.
};

/// Experts with LoRA on either projection or both. `up.b` has the rows of the ungated up weight.
struct AdaptedCall {
  LayerCall layer = {};  ///< With no expert map. Its `up_bias` is that of the ungated weight too.
  Factors up = {};
  Factors down = {};
  /// What a backward pass needs. Without `pre`, nothing is kept.
  TensorView pre = {};
  TensorView up_thin = {};
  TensorView down_thin = {};
};

class TrainingBackend {
 public:
  TrainingBackend() = default;
  TrainingBackend(const TrainingBackend&) = delete;
  TrainingBackend& operator=(const TrainingBackend&) = delete;
  virtual ~TrainingBackend() = default;

  virtual GateOrder gate_order() const = 0;

  /// The GEMM of a router, with the bits that it has within a layer.
  virtual void router(const LinearCall& call, const Scratch& scratch) const = 0;
  virtual void transposed_linear(const TransposedCall& call, const Scratch& scratch) const = 0;
  virtual void low_rank(const LowRankCall& call, const Scratch& scratch) const = 0;
  virtual void outer(const OuterCall& call, const Scratch& scratch) const = 0;
  virtual void activation_gradient(const ActivationGradientCall& call,
                                   const Scratch& scratch) const = 0;
  virtual void sum_routes(const SumCall& call, const Scratch& scratch) const = 0;
  /// Batch-invariant, and with the same bits whether it keeps anything or not.
  virtual void adapted_experts(const AdaptedCall& call, const Scratch& scratch) const = 0;
};

}  // namespace turnout
