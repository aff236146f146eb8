// Packing routes by expert: stable, with none dropped.
#pragma once

#include <cstddef>
#include <cstdint>

#include "turnout/export.h"
#include "turnout/tensor.h"

namespace turnout {

/// Six int32 outputs without gaps. Route t * k + j is slot j of token t; a row is a position in
/// the packed order. The three `packed_` arrays hold -1 from row `offsets[E]` on.
struct Plan {
  TensorView counts = {};         ///< [E]
  TensorView offsets = {};        ///< [E + 1]
  TensorView packed_token = {};   ///< [T * k], row -> token
  TensorView packed_expert = {};  ///< [T * k], row -> expert
  TensorView packed_slot = {};    ///< [T * k], row -> route
  TensorView inverse = {};        ///< [T * k], route -> row, or -1 for an id outside [0, E)
};

TURNOUT_API size_t plan_workspace_bytes(Device device, int64_t routes, int64_t num_experts);

/// `ids` is int32 or int64 [T, k].
TURNOUT_API void plan(const Plan& out, const TensorView& ids, int64_t num_experts,
                      const Resources& resources);

}  // namespace turnout
