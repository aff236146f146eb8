// What the host tells the decode kernel.
#pragma once

#include <cstdint>

#include "cuda/routing/route.h"
#include "cuda/weights/layout.h"
#include "turnout/activation.h"
#include "turnout/tile/types.h"

namespace turnout::cuda {

inline constexpr int max_decode_tokens = 8;  ///< The columns of one tensor-core instruction.
inline constexpr int max_decode_slots = 32;  ///< A token's routes, the shared one too: a lane each.
inline constexpr int max_decode_routes = 128;
inline constexpr int max_decode_ctas = 1023;
/// Of math. After them a warp loads, one joins the grid barrier, and without TMA one more loads.
inline constexpr int decode_warpgroups = 3;
inline constexpr int decode_math_warps = decode_warpgroups * 4;
inline constexpr int decode_math_threads = decode_math_warps * tile::warp_threads;
inline constexpr int max_decode_stages = 32;

/// One warp's cp.async reach only about 20 bytes a nanosecond.
TURNOUT_HOST_DEVICE constexpr int decode_loaders(bool has_tma) { return has_tma ? 1 : 2; }

TURNOUT_HOST_DEVICE constexpr int decode_threads(bool has_tma) {
  return decode_math_threads + (decode_loaders(has_tma) + 1) * tile::warp_threads;
}

/// What a word of a row holds until its value is there. Arithmetic never gives this NaN.
inline constexpr uint32_t unwritten = 0xFFFFFFFF;

/// Divides numbers below 2^23 by one below 2^17, in a tenth of a division's time.
struct Divisor {
  uint64_t reciprocal = 0;

  Divisor() = default;
  explicit Divisor(int value) : reciprocal((uint64_t{1} << 40) / value + 1) {}

  TURNOUT_HOST_DEVICE int into(int number) const {
    return static_cast<int>(static_cast<uint32_t>(number) * reciprocal >> 40);
  }
};

/// For each token a byte: the slot of its route to some expert, or `none`.
struct Slots {
  static constexpr int none = 0xFF;

  uint64_t bytes;

  static TURNOUT_HOST_DEVICE Slots only(int token, int slot) {
    return {~(static_cast<uint64_t>(slot ^ none) << 8 * token)};
  }

  TURNOUT_HOST_DEVICE int of(int token) const {
    return static_cast<int>(bytes >> 8 * token) & none;
  }
};

/// The job of a shared expert that has GEMMs of its own. No other job can come so late.
inline constexpr int shared_job = max_decode_routes - 1;

struct DecodeGemm {
  ExpertWeights weights = {};
  WeightLayout layout = {};
  Divisor by_panels = {};
  int32_t first_job = 0;  ///< `shared_job` for its GEMMs, whose inner rows go by token.
  int32_t chunk_blocks = 1;
  int32_t chunks = 0;  ///< Of a panel.
  /// For a down GEMM: a job's up panels if they are dealt out, and the panels that weigh as much as
  /// one.
  uint32_t dealt_panels = 0;
  uint32_t panels_per_dealt_panel = 0;
  bool is_down = false;
  bool is_companion = false;  ///< It has the kernel's second format.
  GroupReading groups = {};
  Matrix source = {};  ///< [token] for up, [route] for down
  Matrix out = {};     ///< [route]
  int32_t inputs = 0;  ///< Rounded up to a piece.
  int32_t channels = 0;
  int32_t runs = 0;  ///< Of a piece for each lane, in a row that is padded to whole blocks.
  Divisor by_runs = {};
  /// Each job has rows of its own: those of the down GEMM, or tokens with the expert's own scale.
  bool stages_by_job = false;
  bool gated = false;
  bool is_swiglu = false;  ///< Gated, with the default Activation.
  bool has_biases = false;
  bool weight_first = false;
  bool weight_last = false;
  Matrix static_scales = {};
  Matrix bias = {};
  Matrix gate_bias = {};
  Activation activation = {};

  /// `index` counts panels through all of this GEMM's jobs.
  TURNOUT_HOST_DEVICE int job_of(int index) const { return first_job + by_panels.into(index); }
  TURNOUT_HOST_DEVICE int panel_of(int index) const {
    return index - by_panels.into(index) * layout.panels;
  }
};

/// Panels `first`, `first + step`, ... before `end` of one GEMM, counted through all jobs.
struct alignas(16) Share {
  int16_t gemm;  ///< Negative after a CTA's last share.
  /// It began before the grid barrier completed, and counts only if no CTA opts out.
  bool is_tentative;
  int32_t first;
  int32_t end;
  int32_t step;
};

inline constexpr int queued_shares = 2;

/// The start of a CTA's shared memory. A job is one expert, with at most one route of each token.
struct DecodeStorage {
  uint64_t full[decode_warpgroups][max_decode_stages];
  uint64_t empty[max_decode_stages];
  uint64_t routed;  ///< The warps that have a token arrive with its ids.
  uint64_t barrier_passed;
  uint64_t
      share_full[queued_shares];  ///< The first loader arrives, the first time also with the jobs.
  uint64_t share_empty[queued_shares];  ///< The other warps arrive once they have read a share.
  Share shares[queued_shares];
  Slots job_slots[max_decode_routes];
  int32_t job_experts[max_decode_routes];
  int32_t resident_rank;
  int32_t resident_ctas;
  int32_t ids[max_decode_routes];
  float weights[max_decode_routes];
  uint32_t magnitudes[decode_math_warps][max_decode_tokens];
  float row_scales[max_decode_tokens];
};

/// What follows the DecodeStorage.
struct DecodeShared {
  int32_t block_scales = 0;  ///< [group of inputs][token]
  int32_t rows = 0;
  int32_t pitch = 0;  ///< See rows.cuh.
  int32_t stages = 0;
  Divisor by_stages = {};
  SharedArray pipeline = {};  ///< [stage], each a chunk of a panel's blocks
  int32_t factor_offset = 0;  ///< In a panel's first stage.
  int32_t slots = 0;          ///< [expert]
  SharedArray keys = {};      ///< [token], for routing
  int32_t bytes = 0;
};

struct DecodeParams {
  RouteParams route = {};
  Matrix ids = {};
  Matrix weights = {};
  Matrix expert_map = {};
  int64_t expert_map_size = 0;
  int32_t tokens = 0;
  int32_t slots = 0;  ///< Route `token * slots + slot` is a row of both GEMMs' outputs.
  Divisor by_slots = {};
  int32_t experts = 0;  ///< The last one is the shared expert, if there is one.
  /// The previous kernel writes only logits, so all else may be used before it ends.
  bool follows_router = false;
  int32_t first_staging_warp = 0;  ///< Earlier warps route while the others stage the tokens.
  int32_t prefetched_bytes = 0;    ///< Of each up panel, as soon as its expert is known.
  DecodeShared shared = {};
  uint64_t* grid_barrier = nullptr;
  tile::Quad* exchanged = nullptr;  ///< A count, then both GEMMs' rows.
  int32_t exchanged_quads = 0;
  tile::Eviction eviction = tile::Eviction::normal;
  Matrix addend = {};
  Matrix out = {};
  /// For a shared expert with GEMMs of its own: its routes, and its bytes over a routed expert's.
  Slots shared_slots = {};
  float shared_size = 0.0F;
  DecodeGemm gemms[4] = {};  ///< Up and down, and then that shared expert's.
  /// See strided.h. Those of the up GEMM, and then the down GEMM's one.
  tile::TensorMap weight_maps[3] = {};
  ByteTensor weight_tensors[3] = {};  ///< The same, without TMA.

  TURNOUT_HOST_DEVICE bool has_shared_gemms() const { return shared_size > 0.0F; }
};

}  // namespace turnout::cuda
