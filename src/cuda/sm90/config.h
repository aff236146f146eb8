// Chooses how a product is run, by a rule over its shape. No choice changes a result's bits.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/tuning.h"
#include "cuda/sm90/kernels.h"

namespace turnout::cuda {

/// What the host knows of a product. The experts' row counts stay on the device.
struct GemmShape {
  GemmKernels kernels;
  WeightLayout layout;
  int64_t rows;
  int64_t experts;
  int64_t tokens;  ///< What one expert gets at most, unless ids repeat.
  int sm_count;
  /// 16-bit rows that take whole 16-byte stores, no bias, and no activation but SwiGLU.
  bool has_plain_epilogue = false;
};

struct GemmConfig {
  GemmKernel kernel;
  int warpgroups;
  int most_row_tiles;
  int channel_tiles;
  int band;
  int blocks;
  int box_rows;
  bool is_unswapped;
  bool claims_tiles;
  bool weights_read_once;
  SharedLayout shared;
};

struct Product {
  const GemmShape& shape;
  const GemmTuning& forced;
};

/// Fills in how `table` cuts rows into tiles, for products that share it.
void choose_tiles(TileTable& table, std::initializer_list<Product> products);

/// Whether tokens had better be copied into packed rows first, than gathered by the product.
bool gains_from_packed_rows(const GemmShape& shape);

bool runs_unswapped(const Product& product, const TileTable& table);

/// A product that `starts_early` takes its places on the SMs while the one before it still runs.
GemmConfig choose_config(const GemmShape& shape, const TileTable& table, bool starts_early,
                         const GemmTuning& forced);

}  // namespace turnout::cuda
