// What the host tells the GEMM of any kernel family.
#pragma once

#include <cstdint>

#include "cuda/common/matrix.h"
#include "cuda/gemm/job.h"
#include "turnout/tile/types.h"

namespace turnout::cuda {

inline constexpr int chunk_tokens = 16;  ///< What the epilogue handles at once.

/// A math warpgroup's shared memory. The tile's `row_offsets` follow it, if there are any.
template <class Schedule>
struct EpilogueStorage {
  static constexpr int row_bytes = Schedule::panels * 64 * 2;

  uint8_t
      staging[Schedule::staged_chunks * chunk_tokens * row_bytes];  ///< [token][channel], swizzled
  float token_scale[Schedule::max_width];
  float route_weight[Schedule::max_width];
};

struct WeightParams {
  ExpertWeights data = {};
  WeightLayout layout = {};
  GroupReading groups = {};
};

/// A matrix in global memory. `data` and `stride_bytes` are multiples of 16. Bytes past `row_bytes`
/// load as zeros.
struct GlobalRows {
  const uint8_t* data;
  int32_t stride_bytes;
  int32_t row_bytes;
};

struct TokenParams {
  GlobalRows rows = {};
  const int32_t* gather = nullptr;  ///< row -> row of `rows`. If null, they are in order.
  Matrix scales = {};               ///< float32 [row of `rows`, 1 or group of inputs]
};

/// Tiles are numbered in swizzle groups of row tiles. Within a group the row tile moves fastest, so
/// that the CTAs running at one time share both weights and tokens in L2.
struct TileParams {
  TileTable table = {};  ///< Without `tiles`, one expert has all the rows.
  int32_t rows = 0;
  uint32_t* claims = nullptr;  ///< Starts at zero. If null, CTAs take tiles in turn.
  int32_t most_row_tiles = 0;
  int32_t channel_tiles = 0;
  int32_t swizzle_group = 1;  ///< In row tiles.
};

using tile::detail::stage_barrier_bytes;
inline constexpr int queued_tiles = 8;
inline constexpr int queued_tile_bytes = 16;

/// A family adds at least `shared`, its layout of shared memory.
struct CommonGemmParams {
  WeightParams weights = {};
  TokenParams tokens = {};
  TileParams tiles = {};
  EpilogueParams epilogue = {};
  int32_t warpgroups = 0;  ///< Of math.
};

/// How a family cuts a GEMM into tiles.
struct TileConfig {
  int warpgroups;
  int most_row_tiles;
  int channel_tiles;
  int swizzle_group;
  bool claims_tiles;
};

CommonGemmParams common_params(const GemmJob& job, const TileConfig& config);

}  // namespace turnout::cuda
