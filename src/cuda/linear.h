// The launches of a dense or grouped product.
#pragma once

#include <cstddef>

#include "core/backend.h"

namespace turnout::cuda {

size_t linear_workspace_bytes(const TensorView& x, const PackedWeight& weight);

void linear(const LinearCall& call, const Resources& resources, int sm_count);

}  // namespace turnout::cuda
