// The kernels of the backward pass and of LoRA. core/training.h says what they compute.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/training.h"
#include "cuda/common/gpu.h"
#include "cuda/common/matrix.h"

namespace turnout::cuda {

inline constexpr GateOrder gate_order = {.run = 8, .gate_first = true};  // See `row_origin`.

template <class T>
T* array_of(const TensorView& tensor) {
  return static_cast<T*>(tensor.data);
}

/// Where the device has the number of rows in use.
inline const int32_t* row_limit_of(const TensorView& offsets) {
  return array_of<int32_t>(offsets) + offsets.shape[0] - 1;
}

/// Packs part of the transpose of `weight` as the 16-bit weight `target`, whose outputs are the
/// inputs from `first_input` on. That is where a block starts.
void dequantize_transposed(const PackedWeight& target, const PackedWeight& weight,
                           int64_t first_expert, int64_t first_input, cudaStream_t stream);

struct LowRankJob {
  Matrix target = {};
  Matrix thin = {};  ///< Optional.
  Matrix source = {};
  const int32_t* gather = nullptr;
  Factors factors = {};  ///< Optional if it activates.
  const int32_t* row_experts = nullptr;
  const int32_t* row_limit = nullptr;
  const float* row_weights = nullptr;
  int64_t rows = 0;
  int64_t experts = 0;
  int64_t outputs = 0;
  /// The previous kernel is the GEMM that writes `target`, and all else was complete before it.
  bool follows_gemm = false;
  /// If given, it gets the activation of the sums, and `target` gets them only if it is `kept`.
  Matrix inner = {};
  Activation activation = {};
  bool gated = false;
  bool kept = true;
};

void low_rank(const LowRankJob& job, const GpuProperties& gpu, cudaStream_t stream);

void outer(const OuterCall& call, cudaStream_t stream);

void activation_gradient(const ActivationGradientCall& call, cudaStream_t stream);

}  // namespace turnout::cuda
