// The shapes in which the GEMM is compiled.
#pragma once

#include <cstdint>

namespace turnout::cuda {

/// Few rows an expert: bound by memory, so small blocks, several to an SM.
struct Streaming {
  static constexpr int panels = 1;  ///< Of each math warpgroup.
  static constexpr int min_width = 8;
  static constexpr int max_width = 64;
  static constexpr int max_warpgroups = 4;
  static constexpr int token_warps = 1;  ///< Beside the warp that loads weights.

  static constexpr bool moves_registers = false;
};

/// Many rows an expert: one block an SM, with nearly all its registers holding sums.
template <int MaxWidth>
struct Wide {
  static constexpr int panels = 2;
  static constexpr int min_width = 32;
  static constexpr int max_width = MaxWidth;
  static constexpr int max_warpgroups = 2;
  static constexpr int token_warps = 3;

  static constexpr bool moves_registers = true;
};

/// As Wide, for FP8 with block scales: each warpgroup has half the tokens, and every panel.
struct Unswapped : Wide<128> {
  static constexpr int min_width = max_width;
  static constexpr int tile_panels = panels * max_warpgroups;
};

template <class Schedule>
inline constexpr int max_threads = Schedule::max_warpgroups * 128 +
                                   (1 + Schedule::token_warps) * 32;

/// Whether two blocks can share their weights' loads. Weights that are unpacked are too few to
/// gain.
template <class Policy, class Schedule>
inline constexpr bool may_pair = Schedule::panels > 1 && !Policy::in_registers;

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

}  // namespace turnout::cuda
