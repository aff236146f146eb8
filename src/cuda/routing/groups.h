// What `grouped_linear` needs before its GEMM, made from offsets that only the device can read.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/common/matrix.h"
#include "cuda/routing/row_tiles.h"

namespace turnout::cuda {

struct GroupParams {
  Matrix offsets = {};
  int32_t experts = 0;
  int32_t rows = 0;
  TileTable table = {};
  int32_t* row_expert = nullptr;  ///< Optional. -1 for a row of no expert.
  Matrix out = {};                ///< Its rows of no expert are set to zero.
  int32_t channels = 0;
};

void prepare_groups(const GroupParams& params, int sm_count, cudaStream_t stream);

}  // namespace turnout::cuda
