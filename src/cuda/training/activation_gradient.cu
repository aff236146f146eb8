// The backward pass between an expert's two projections, in one pass over each row. A warp has one.
#include "core/activation_slope.h"
#include "cuda/common/runtime.h"
#include "cuda/training/kernels.h"
#include "cuda/training/rows.cuh"

namespace turnout::cuda {
namespace {

constexpr int warps = 4;

struct Params {
  Matrix pre_gradient;
  Matrix weighted_inner;
  Matrix pre;
  Matrix inner_gradient;
  float* weight_gradient;
  const float* row_weights;
  const int32_t* row_limit;
  Activation activation;
  int32_t channels;
  bool gated;
};

/// Returns the piece's share of the route weight's gradient.
template <class T>
TURNOUT_DEVICE float differentiate(const Params& params, const Activation& activation, int row,
                                   int channel, float weight) {
  const int column = params.gated ? 2 * channel : channel;
  uint16_t* const pre = row_at(params.pre, row);
  Piece gate = widen_piece<T>(piece_at(pre, column));
  Piece up = params.gated ? widen_piece<T>(piece_at(pre, column + piece_columns)) : Piece{};
  Piece inner = widen_piece<T>(piece_at(row_at(params.inner_gradient, row), channel));
  float sum = 0.0F;
#pragma unroll
  for (int i = 0; i < piece_columns; ++i) {
    const bool exists = channel + i < params.channels;
    const float gradient = inner.value[i];
    const Sloped f = sloped_gate(gate.value[i], activation);
    const Sloped u = params.gated ? sloped_up(up.value[i], activation) : Sloped{1.0F, 0.0F};
    sum += exists ? gradient * f.value * u.value : 0.0F;
    gate.value[i] = exists ? weight * gradient * f.slope * u.value : 0.0F;
    up.value[i] = exists ? weight * gradient * f.value * u.slope : 0.0F;
    inner.value[i] = weight * f.value * u.value;
  }
  uint16_t* const out = row_at(params.pre_gradient, row);
  piece_at(out, column) = narrow_piece<T>(gate);
  if (params.gated) piece_at(out, column + piece_columns) = narrow_piece<T>(up);
  if (params.weighted_inner.present())
    piece_at(row_at(params.weighted_inner, row), channel) = narrow_piece<T>(inner);
  return sum;
}

/// With `IsPlain` the activation is a constant, which removes every branch on it.
template <class T, bool IsPlain>
__global__ void __launch_bounds__(warps* tile::warp_threads)
    differentiate_rows(const __grid_constant__ Params params) {
  follow_previous_kernel();
  const int row = static_cast<int>(blockIdx.x * warps + threadIdx.x / tile::warp_threads);
  const int lane = static_cast<int>(threadIdx.x % tile::warp_threads);
  if (row >= *params.row_limit) return;
  const Activation activation = IsPlain ? Activation{} : params.activation;
  const float weight = params.row_weights[row];
  float sum = 0.0F;
  for (int channel = lane * piece_columns; channel < params.channels;
       channel += tile::warp_threads * piece_columns) {
    sum += differentiate<T>(params, activation, row, channel, weight);
  }
#pragma unroll
  for (int bit = 1; bit < tile::warp_threads; bit *= 2) sum += ptx::shuffle(sum, lane ^ bit);
  if (lane == 0) params.weight_gradient[row] = sum;
}

template <class T>
auto kernel_for(const Activation& activation) {
  return activation == Activation{} ? differentiate_rows<T, true> : differentiate_rows<T, false>;
}

}  // namespace

void activation_gradient(const ActivationGradientCall& call, cudaStream_t stream) {
  static_assert(gate_order.run == piece_columns && gate_order.gate_first);
  launch(call.pre.dtype == DType::bfloat16 ? kernel_for<tile::bf16>(call.activation)
                                           : kernel_for<tile::f16>(call.activation),
         {.ctas = ceil_div<int64_t>(call.pre.shape[0], warps),
          .threads = warps * tile::warp_threads,
          .pdl = true},
         Params{.pre_gradient = matrix_of(call.pre_gradient),
                .weighted_inner = matrix_of(call.weighted_inner),
                .pre = matrix_of(call.pre),
                .inner_gradient = matrix_of(call.inner_gradient),
                .weight_gradient = array_of<float>(call.weight_gradient),
                .row_weights = array_of<float>(call.row_weights),
                .row_limit = row_limit_of(call.offsets),
                .activation = call.activation,
                .channels = static_cast<int32_t>(call.inner_gradient.shape[1]),
                .gated = call.gated},
         stream);
}

}  // namespace turnout::cuda
