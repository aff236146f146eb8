// The schedules in which the GEMM is compiled, and what the host tells it.
#pragma once

#include <cstdint>

#include "cuda/gemm/params.h"

namespace turnout::cuda::sm80 {

/// Few rows for each expert: bound by memory, so many warps share the dequantization.
struct Streaming {
  static constexpr int panels = 1;  ///< Of each math warpgroup.
  static constexpr int min_width = 8;
  static constexpr int max_width = 32;
  static constexpr int max_warpgroups = 4;
  static constexpr int staged_chunks = 1;
};

/// Many rows for each expert: each load of tokens from shared memory serves two panels. Loader
/// warps take as many registers as the others, which leaves 168 for each thread.
template <int MaxWidth>
struct Wide {
  static constexpr int panels = 2;
  static constexpr int min_width = 16;
  static constexpr int max_width = MaxWidth;
  static constexpr int max_warpgroups = 2;
  static constexpr int staged_chunks = 1;
};

/// These follow the math warps, in this order.
inline constexpr int weight_warps = 2;
inline constexpr int token_warps = 2;
inline constexpr int loader_threads = (weight_warps + token_warps) * tile::warp_threads;

/// Of the 16 named barriers, the CTA and each math warpgroup have one, and each stage.
inline constexpr int first_stage_barrier = 1 + Streaming::max_warpgroups;
inline constexpr int max_stages = 16 - first_stage_barrier;

/// Where a token's share of a block lies in a stage. The 16-byte pieces of each slab are swizzled,
/// so that ldmatrix meets no bank twice.
template <int Slabs>
TURNOUT_HOST_DEVICE constexpr int token_offset(int token, int byte) {
  return token * Slabs * tile::slab_bytes + (byte ^ token % 8 * 16);
}

struct SharedLayout {
  int32_t stages = 0;
  int32_t stage_bytes = 0;    ///< A stage starts with the tokens.
  SharedArray weights = {};   ///< In a stage: [panel], each a block
  SharedArray scales = {};    ///< In a stage: [group of inputs][token]
  SharedArray epilogue = {};  ///< [math warpgroup]
  int32_t queue = 0;
  SharedArray barriers = {};  ///< [stage]
  int32_t bytes = 0;
};

struct GemmParams : CommonGemmParams {
  SharedLayout shared = {};
  int32_t threads = 0;
  uint32_t zero = 0;  ///< For the Throttle.
  int32_t panel_bytes = 0;
  int32_t last_scale = 0;             ///< Of a token, if it has them by groups of inputs.
  ByteTensor weight_tensors[2] = {};  ///< See strided.h.
};

}  // namespace turnout::cuda::sm80
