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
  const int32_t* inverse = nullptr;  ///< Complete before the previous kernel began.
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t channels = 0;
};

void combine(const CombineParams& params, cudaStream_t stream);

}  // namespace turnout::cuda
