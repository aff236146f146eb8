// The launches of one MoE layer: plan, up, down, combine.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.h"

namespace turnout::cuda {

size_t layer_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k, DType dtype);

void layer(const LayerCall& call, const Resources& resources, int sm_count);

}  // namespace turnout::cuda
