// Chooses how a product is run, by a rule over its shape. No choice changes a result's bits.
#pragma once

#include <cstdint>

#include "core/tuning.h"
#include "cuda/gemm/kernels.h"

namespace turnout::cuda {

/// What the host knows of a product. The experts' row counts stay on the device.
struct GemmShape {
  GemmKernels kernels;
  WeightLayout layout;
  int64_t rows;
  int64_t experts;
  int64_t tokens;  ///< What one expert gets at most, unless ids repeat.
  int sm_count;
};

struct GemmConfig {
  GemmKernel kernel;
  int warpgroups;
  int most_row_tiles;
  int channel_tiles;
  int band;
  int blocks;
  int box_rows;
  bool claims_tiles;
  bool weights_read_once;
  SharedLayout shared;
};

/// The most rows in a tile. Both products of a layer share one table, and so the smaller width.
int choose_width(const GemmShape& shape, const GemmTuning& forced);

/// A product that `starts_early` takes its places on the SMs while the one before it still runs.
GemmConfig choose_config(const GemmShape& shape, int width, bool starts_early,
                         const GemmTuning& forced);

}  // namespace turnout::cuda
