// Dense and grouped GEMMs on prepacked weights.
#pragma once

#include <cstddef>

#include "turnout/export.h"
#include "turnout/tensor.h"
#include "turnout/weight.h"

namespace turnout {

struct LinearOptions {
  TensorView bias = {};  ///< float [E, N]
  /// Given exactly if `x` is already in the weight's 8-bit compute type: float32 [rows, 1], or
  /// [rows, ceil(K/128)] for fp8_block.
  TensorView x_scales = {};
  /// 8-bit compute, not fp8_block: float32 [E], a fixed activation scale in place of one per row.
  TensorView static_scales = {};
};

/// The workspace of `linear`, `grouped_linear` and `int8_linear`. It depends on the type, shape,
/// strides and alignment of `x`.
TURNOUT_API size_t linear_workspace_bytes(const TensorView& x, const PackedWeight& weight);

/// out [rows, N] = x [rows, K] * weight^T + bias, for a weight of one expert. `x` is bfloat16 or
/// float16, or float32 on the CPU; 16-bit `x` and 16-bit weights must have the same type. `out` has
/// any float type: the accumulators are FP32 and are narrowed once.
TURNOUT_API void linear(const TensorView& out, const TensorView& x, const PackedWeight& weight,
                        const LinearOptions& options, const Resources& resources);

/// As `linear`, with expert e applied to rows `offsets[e]` to `offsets[e + 1]`. `offsets` is int32
/// or int64 [E + 1] and is never read on the host: each entry is raised to the one before it and
/// clamped to [0, rows]. Rows of no expert become zero.
TURNOUT_API void grouped_linear(const TensorView& out, const TensorView& x,
                                const PackedWeight& weight, const TensorView& offsets,
                                const LinearOptions& options, const Resources& resources);

/// The GEMM of int8 `x` [rows, K] and the codes of a weight packed as int8 for int8 compute; its
/// scales are not used. An int32 `out` gets the exact sums, and `alpha` must be 1. An int8 `out`
/// gets float(sum) * alpha, rounded to nearest even and saturated to [-128, 127].
TURNOUT_API void int8_linear(const TensorView& out, const TensorView& x, const PackedWeight& weight,
                             float alpha, const Resources& resources);

}  // namespace turnout
