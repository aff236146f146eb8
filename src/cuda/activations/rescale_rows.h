// Completes inner rows in float16, as narrow_inner.cuh describes them.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/common/matrix.h"

namespace turnout::cuda {

struct RescaleParams {
  Matrix rows = {};       ///< Aligned, and padded to 16 bytes.
  Matrix overflows = {};  ///< The same rows in float32, valid only where they have overflowed.
  Matrix scales = {};
  int32_t row_count = 0;
  int32_t columns = 0;
};

/// Writes every row's scale, and rewrites the few that have overflowed. The next kernel may start
/// before the previous one has ended.
void rescale_rows(const RescaleParams& params, cudaStream_t stream);

}  // namespace turnout::cuda
