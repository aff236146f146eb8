// Runs a layer as one kernel, where that is possible and faster than separate kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.h"
#include "cuda/family.h"
#include "cuda/fused_call.h"

namespace turnout::cuda {

/// 0 for a batch that is too large.
size_t decode_workspace_bytes(const Experts& experts, int64_t tokens, int64_t slots, DType dtype);

/// False, with nothing launched, if the call is left to separate kernels.
bool try_decode(const FusedCall& call, const Resources& resources, const Gpu& gpu);

}  // namespace turnout::cuda
