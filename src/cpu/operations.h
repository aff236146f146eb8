// The operations behind `cpu_backend()`; see core/backend.h for their contracts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/backend.h"

namespace turnout::cpu {

void prepack(const PackedWeight& packed, const WeightView& weight, const WeightView* gate,
             const Resources& resources);
void unpack(const WeightView& weight, const WeightView* gate, const PackedWeight& packed,
            const Resources& resources);
void quantize(const WeightView& quantized, const TensorView& source, const Resources& resources);

/// Fills `ids` and `weights`, each [top_k], for one row of `logits`.
void route_token(int32_t* ids, float* weights, const TensorView& logits, int64_t token,
                 const RouteOptions& options);
void route(const TensorView& ids, const TensorView& weights, const TensorView& logits,
           const RouteOptions& options, const Resources& resources);

void combine(const CombineCall& call, const Resources& resources);

void plan(const Plan& out, const TensorView& ids, int64_t num_experts);

size_t linear_workspace_bytes(const TensorView& x, const PackedWeight& weight);
void linear(const LinearCall& call, const Resources& resources);

size_t layer_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k, DType dtype);
void layer(const LayerCall& call, const Resources& resources);

}  // namespace turnout::cpu
