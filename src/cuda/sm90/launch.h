// Runs one product.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/sm90/config.h"
#include "turnout/weight.h"

namespace turnout::cuda {

/// Activations as the GEMM reads them: aligned rows of the compute type.
struct Tokens {
  Matrix rows = {};
  int64_t row_count = 0;
  Matrix scales = {};
  const int32_t* gather = nullptr;
  /// Each block's scales are a run, aligned and padded to 16 bytes.
  bool has_scale_columns = false;
};

struct GemmJob {
  const PackedWeight& weight;
  const GemmShape& shape;
  const GemmTuning& forced;
  Tokens tokens = {};
  TileTable table = {};  ///< Only a width, for a dense product.
  int product = 0;       ///< Which of the products that share the table.
  bool load_weights_early = false;
  /// What follows from the weight and `out` is filled in.
  EpilogueParams epilogue = {};
  bool out_is_padded = false;  ///< Its rows may be written up to the next 16 bytes.
};

GroupReading group_reading(Format format, const WeightLayout& layout);

/// Whether `out` has 16-bit rows that take whole 16-byte stores.
bool can_stage(const Matrix& out, int64_t channels);

/// `tokens` is the type of the rows that the product reads.
GemmShape gemm_shape(const PackedWeight& weight, DType tokens, int64_t rows, int64_t most_rows,
                     int sm_count);

void run_gemm(const GemmJob& job, cudaStream_t stream);

}  // namespace turnout::cuda
