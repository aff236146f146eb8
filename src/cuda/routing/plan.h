// The plan on the GPU, with what may ride in its first launch: routing, converting the input, and
// prefetching weights.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/peer_buffer.h"
#include "cuda/activations/convert_rows.h"
#include "cuda/routing/route.h"
#include "cuda/routing/row_tiles.h"

namespace turnout::cuda {

/// As in turnout::Plan. All but `packed_token`, `inverse` and `packed_rows` may be null.
struct PlanArrays {
  int32_t* counts = nullptr;
  int32_t* offsets = nullptr;
  int32_t* packed_token = nullptr;
  int32_t* packed_expert = nullptr;
  int32_t* packed_slot = nullptr;
  int32_t* inverse = nullptr;
  float* packed_weight = nullptr;
  int32_t* packed_rows = nullptr;  ///< One number: the routes that were not skipped.
  TileTable table = {};
};

/// Evenly spaced pieces of memory that spare CTAs ask L2 for.
struct Prefetch {
  static constexpr int piece_bytes = 8192;

  const uint8_t* data = nullptr;
  int64_t stride = 0;
  int32_t pieces = 0;

  /// So many keep memory busy. More would only put the plan's own loads behind theirs.
  TURNOUT_HOST_DEVICE int ctas() const { return pieces > 0 ? 16 : 0; }
};

/// For the routes in the inbox of a peer buffer, whose rows go back to the ranks that sent them.
struct Senders {
  const PeerControl* control = nullptr;
  int32_t routes = 0;  ///< Of each.
  int64_t row_bytes = 0;
  int64_t* row_offsets = nullptr;  ///< [row], for the down GEMM.

  TURNOUT_HOST_DEVICE int64_t id_offset() const { return control ? control->id_offset : 0; }

  TURNOUT_HOST_DEVICE void address(int row, int route) const {
    if (control) row_offsets[row] = control->distances[route / routes] + route % routes * row_bytes;
  }
};

struct PlanJob {
  /// With `route.logits`, these are int32 and float32 scratch, which routing fills.
  Matrix ids = {};
  Matrix weights = {};
  RouteParams route = {};
  Matrix expert_map = {};
  int64_t expert_map_size = 0;
  int32_t tokens = 0;
  int32_t top_k = 0;
  int32_t experts = 0;
  int32_t* chunk_counts = nullptr;  ///< Scratch of `chunk_count_entries`.
  PlanArrays out = {};
  ConvertParams convert = {};
  Prefetch prefetch = {};
  Senders senders = {};
};

int64_t chunk_count_entries(int64_t routes, int64_t experts);

void plan(const PlanJob& job, cudaStream_t stream);

/// As `plan`, for a job that wants every array but `counts`, `offsets` and `packed_slot`, and reads
/// no row past `packed_rows`.
void plan_layer(PlanJob job, cudaStream_t stream);

/// What `grouped_linear` needs before its GEMM, made from offsets that only the device can read.
struct GroupParams {
  Matrix offsets = {};
  int32_t experts = 0;
  int32_t rows = 0;
  TileTable table = {};
  int32_t* row_expert = nullptr;  ///< Optional. -1 for a row of no expert.
  Matrix out = {};                ///< Its rows of no expert are set to zero.
  int32_t channels = 0;
};

void prepare_groups(const GroupParams& params, int sm_count, cudaStream_t stream);

}  // namespace turnout::cuda
