// The calls that take several launches, or a choice between kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.h"
#include "cuda/family.h"
#include "cuda/fused_call.h"

namespace turnout::cuda {

size_t linear_workspace_bytes(const TensorView& x, const PackedWeight& weight);

/// router.h says what `splits_inputs` means.
void linear(const LinearCall& call, const Resources& resources, const Gpu& gpu,
            bool splits_inputs = false);

size_t layer_workspace_bytes(const Experts& experts, int64_t tokens, int64_t slots, DType dtype);

void layer(const WholeLayerCall& call, const Gpu& gpu);

/// The experts' part of `peer_layer`. See `FusedCall::senders`.
size_t inbox_workspace_bytes(const Experts& experts, int64_t tokens, int64_t slots, DType dtype);
void run_inbox(const FusedCall& call, const Resources& resources, const Gpu& gpu);

size_t peer_workspace_bytes(const Experts& experts, const Peers& peers, int64_t top_k, DType dtype);
void peer_layer(const LayerCall& call, const Peers& peers, const Resources& resources,
                const Gpu& gpu);

}  // namespace turnout::cuda
