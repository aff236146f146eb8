// What the host tells the decode kernel.
#pragma once

#include <cstdint>

#include "cuda/routing/route.h"
#include "cuda/weights/layout.h"
#include "turnout/activation.h"
#include "turnout/tile/types.h"

namespace turnout::cuda {

inline constexpr int max_decode_routes = 32;  ///< A lane for each.
inline constexpr int max_decode_ctas = 1023;
/// Of math. One more warp loads, and one joins the grid barrier.
inline constexpr int decode_warpgroups = 3;
inline constexpr int decode_math_threads = decode_warpgroups * tile::warpgroup_threads;
inline constexpr int decode_threads = decode_math_threads + 2 * tile::warp_threads;
inline constexpr int max_decode_stages = 32;

/// What a word of a row holds until its value is there. Arithmetic never gives this NaN.
inline constexpr uint32_t unwritten = 0xFFFFFFFF;

struct DecodeGemm {
  const uint8_t* data = nullptr;
  WeightLayout layout = {};
  GroupReading groups = {};
  Matrix source = {};  ///< [token] for up, [route] for down
  Matrix out = {};     ///< [route]
  int32_t inputs = 0;  ///< Rounded up to a piece.
  int32_t channels = 0;
  bool gated = false;
  bool weight_first = false;
  bool weight_last = false;
  Matrix static_scales = {};
  Matrix bias = {};
  Matrix gate_bias = {};
};

/// The start of a CTA's shared memory.
struct DecodeStorage {
  uint64_t full[decode_warpgroups][max_decode_stages];
  uint64_t empty[max_decode_stages];
  uint64_t routed;  ///< The warps that have a token arrive with its ids.
  uint64_t barrier_passed;
  int32_t resident_rank;
  int32_t resident_ctas;
  int32_t ids[max_decode_routes];
  float weights[max_decode_routes];
  uint32_t magnitudes[decode_math_threads / tile::warp_threads];
};

/// What follows the DecodeStorage.
struct DecodeShared {
  int32_t block_scales = 0;
  int32_t keys = 0;  ///< [token], for routing
  int32_t row = 0;
  int32_t stages = 0;
  SharedArray pipeline = {};  ///< [stage], each a chunk of a panel's blocks
  int32_t factor_offset = 0;  ///< In a panel's first stage.
  int32_t bytes = 0;
};

struct DecodeParams {
  RouteParams route = {};
  Matrix ids = {};
  Matrix weights = {};
  Matrix expert_map = {};
  int64_t expert_map_size = 0;
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t experts = 0;
  DecodeShared shared = {};
  uint64_t* grid_barrier = nullptr;
  tile::Quad* exchanged = nullptr;  ///< A count, then both GEMMs' rows.
  int32_t exchanged_quads = 0;
  tile::Eviction eviction = tile::Eviction::normal;
  DecodeGemm gemms[2] = {};
  Activation activation = {};
  Matrix addend = {};
  Matrix out = {};
  /// See strided.h. Those of the up GEMM, and then the down GEMM's one.
  tile::TensorMap weight_maps[3] = {};
};

}  // namespace turnout::cuda
