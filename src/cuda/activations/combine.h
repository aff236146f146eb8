// Each token sums its routes' rows, in slot order.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/common/matrix.h"

namespace turnout::cuda {

struct CombineParams {
  Matrix out = {};
  Matrix rows = {};  ///< Of `out`'s type, already weighted, aligned and padded to 16 bytes.
  Matrix addend = {};
  const int32_t* inverse = nullptr;
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t channels = 0;
  bool starts_early = true;          ///< `inverse` was complete before the previous kernel began.
  const int64_t* failure = nullptr;  ///< If it holds anything but 0, all of `out` is NaN.
};

int64_t combine_ctas(const CombineParams& params);

void combine(const CombineParams& params, cudaStream_t stream);

}  // namespace turnout::cuda
