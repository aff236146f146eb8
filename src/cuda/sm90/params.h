// The schedules in which the GEMM is compiled, and what the host tells it.
#pragma once

#include <cstdint>

#include "cuda/gemm/params.h"
#include "turnout/tile/types.h"

namespace turnout::cuda::sm90 {

/// Few rows for each expert: bound by memory, so CTAs are small, and several fit an SM.
struct Streaming {
  static constexpr int panels = 1;  ///< Of each math warpgroup.
  static constexpr int min_width = 8;
  static constexpr int max_width = 64;
  static constexpr int max_warpgroups = 4;
  static constexpr int staged_chunks = 2;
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
  static constexpr int staged_chunks = 2;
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

/// A math warp's shared memory in the Unswapped schedule.
struct UnswappedStorage {
  uint8_t staging[16 * 128];  ///< A SwizzledTile of its tokens.
  float route_weight[16];
};

/// In a cluster, a shared address also names its CTA. A wgmma descriptor has no bits for that.
TURNOUT_HOST_DEVICE constexpr tile::SharedAddress within_cta(tile::SharedAddress address) {
  return address & 0xFFFFFF;
}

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

/// The loader warps follow the math warpgroups.
struct GemmParams : CommonGemmParams {
  SharedLayout shared = {};
  tile::Eviction eviction = tile::Eviction::normal;  ///< Of the weights.
  /// The tile table was complete before the previous kernel began, so weights load while it runs.
  bool load_weights_early = false;
  /// For a HandOver, the number of the first tile that is not early. Otherwise zero.
  uint32_t first_late_tile = 0;
  uint32_t awaited_writers = 0;  ///< Zero in the GEMM that writes.
  /// A stage's token scales come by one TMA copy, from the 16 bytes that hold its first row's.
  bool bulk_scales = false;
  int32_t box_rows = 0;  ///< Of `token_map`, for tokens that are not gathered. A power of two.
  tile::TensorMap token_map = {};
  tile::TensorMap weight_maps[2] = {};  ///< See strided.h.
};

}  // namespace turnout::cuda::sm90
