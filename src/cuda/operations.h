// The calls that take several launches, or a choice between kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.h"
#include "cuda/family.h"

namespace turnout::cuda {

size_t linear_workspace_bytes(const TensorView& x, const PackedWeight& weight);

void linear(const LinearCall& call, const Resources& resources, const Gpu& gpu);

size_t layer_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k, DType dtype);

void layer(const LayerCall& call, const Resources& resources, const Gpu& gpu);

}  // namespace turnout::cuda
