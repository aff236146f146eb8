// Turns rows of activations into what the GEMM reads: aligned rows of the compute type, and scales.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/common/matrix.h"
#include "turnout/tensor.h"

namespace turnout::cuda {

inline constexpr int convert_warps = 16;
inline constexpr int convert_shared_bytes = convert_warps * 4;

enum class Conversion : int32_t {
  none,
  copy,         ///< The same elements, for rows that the GEMM cannot read in place.
  row_scale,    ///< One scale a row. For float16 it is a power of two that prevents overflow.
  block_scale,  ///< One scale for each 128 inputs in E4M3, or for each 32 in int8.
};

struct ConvertParams {
  Conversion conversion = Conversion::none;
  Matrix source = {};
  Matrix target = {};  ///< Rows are aligned, and padded to 16 bytes.
  Matrix scales = {};
  int32_t rows = 0;
  int32_t columns = 0;
  const int32_t* row_limit = nullptr;   ///< If given, the device's own count of rows.
  const int32_t* gather = nullptr;      ///< row -> row of `source`
  const int32_t* row_expert = nullptr;  ///< Rows of expert -1 are skipped. Null means expert 0.
  Matrix static_scales = {};            ///< [expert]

  // Filled in by `shape_conversion`.
  bool vector_loads = false;
  int32_t row_warps = 1;
};

/// Completes `params`, and returns the CTAs of `convert_warps` warps that the work takes.
int64_t shape_conversion(ConvertParams& params);

/// With `release_early`, the next kernel may start before the previous one has ended.
void convert_rows(ConvertParams params, bool release_early, cudaStream_t stream);

}  // namespace turnout::cuda
