// The schedules in which the GEMM is compiled, and what the host tells it.
#pragma once

#include <cstdint>

#include "cuda/common/matrix.h"
#include "cuda/gemm.h"
#include "turnout/tile/types.h"

namespace turnout::cuda::sm90 {

/// Few rows for each expert: bound by memory, so CTAs are small, and several fit an SM.
struct Streaming {
  static constexpr int panels = 1;  ///< Of each math warpgroup.
  static constexpr int min_width = 8;
  static constexpr int max_width = 64;
  static constexpr int max_warpgroups = 4;
  static constexpr int token_warps = 1;  ///< Beside the warp that loads weights.

  static constexpr bool moves_registers = false;
};

/// Many rows for each expert: one CTA for each SM, with nearly all its registers as accumulators.
template <int MaxWidth>
struct Wide {
  static constexpr int panels = 2;
  static constexpr int min_width = 32;
  static constexpr int max_width = MaxWidth;
  static constexpr int max_warpgroups = 2;
  static constexpr int token_warps = 3;

  static constexpr bool moves_registers = true;
};

/// As Wide, but without swap-AB, for FP8 with block scales: each warpgroup has half the tokens, and
/// every panel.
struct Unswapped : Wide<128> {
  static constexpr int min_width = max_width;
  static constexpr int tile_panels = panels * max_warpgroups;
};

template <class Schedule>
inline constexpr int max_threads = Schedule::max_warpgroups * 128 +
                                   (1 + Schedule::token_warps) * 32;

/// Whether a cluster of two CTAs can share weights by TMA multicast. Dequantized weights have too
/// few bytes to gain from it.
template <class Policy, class Schedule>
inline constexpr bool may_cluster = Schedule::panels > 1 && !Policy::in_registers;

inline constexpr int chunk_tokens = 16;  ///< What the epilogue handles at once.

/// A math warpgroup's shared memory.
template <class Schedule>
struct EpilogueStorage {
  static constexpr int row_bytes = Schedule::panels * 64 * 2;

  uint8_t staging[2 * chunk_tokens * row_bytes];  ///< [token][channel] of two chunks, swizzled
  float token_scale[Schedule::max_width];
  float route_weight[Schedule::max_width];
};

/// A math warp's shared memory in the Unswapped schedule.
struct UnswappedStorage {
  uint8_t staging[16 * 128];  ///< A SwizzledTile of its tokens.
  float route_weight[16];
};

struct WeightParams {
  ExpertWeights data = {};
  WeightLayout layout = {};
  GroupReading groups = {};
  tile::Eviction eviction = tile::Eviction::normal;
  /// The tile table was complete before the previous kernel began, so weights load while it runs.
  bool load_early = false;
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
  const int32_t* gather = nullptr;  ///< row -> row of `rows`. If null, rows load by TMA.
  int32_t box_rows = 0;             ///< A power of two.
  Matrix scales = {};               ///< float32 [row of `rows`, 1 or block]
  /// A stage's scales come by one TMA copy, from the 16 bytes that hold its first row's.
  bool bulk_scales = false;
};

/// Tiles are numbered in swizzle groups of row tiles. Within a group the row tile moves fastest, so
/// that the CTAs running at one time share both weights and tokens in L2.
struct TileParams {
  TileTable table = {};  ///< Without `tiles`, one expert has all the rows.
  int32_t rows = 0;
  int32_t* claims = nullptr;  ///< Starts at zero. If null, CTAs take tiles in turn.
  int32_t most_row_tiles = 0;
  int32_t channel_tiles = 0;
  int32_t swizzle_group = 1;  ///< In row tiles.
};

/// In a cluster, a shared address also names its CTA. A wgmma descriptor has no bits for that.
TURNOUT_HOST_DEVICE constexpr tile::SharedAddress within_cta(tile::SharedAddress address) {
  return address & 0xFFFFFF;
}

using tile::detail::stage_barrier_bytes;
inline constexpr int queued_tiles = 8;
inline constexpr int queued_tile_bytes = 16;
inline constexpr int inbox_slot_bytes = 16;

struct SharedLayout {
  int32_t stages = 0;
  int32_t slab_stride = 0;
  int32_t panel_stride = 0;
  SharedArray tokens = {};        ///< [stage][slab], each a SwizzledTile
  SharedArray weights = {};       ///< [stage][panel], each a block
  SharedArray block_scales = {};  ///< [stage][token]
  SharedArray epilogue = {};      ///< [math warpgroup]
  int32_t inbox = 0;  ///< The tile numbers that a cluster's first CTA sends, each with a barrier.
  int32_t queue = 0;  ///< Tiles, then their barriers.
  int32_t barriers = 0;
  int32_t bytes = 0;
};

struct GemmParams {
  tile::TensorMap token_map = {};
  WeightParams weights = {};
  TokenParams tokens = {};
  TileParams tiles = {};
  EpilogueParams epilogue = {};
  SharedLayout shared = {};
  int32_t warpgroups = 0;               ///< Of math. The loader warps follow them.
  tile::TensorMap weight_maps[2] = {};  ///< See strided.h.
};

}  // namespace turnout::cuda::sm90
