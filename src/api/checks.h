// Checks that several calls share. The binding also runs some before it allocates outputs.
#pragma once

#include <cstdint>

#include "api/call_check.h"
#include "turnout/experts.h"
#include "turnout/route.h"
#include "turnout/weight.h"

namespace turnout {

void check_spec(const char* name, const WeightSpec& spec);

/// Everything about a packed weight but its memory.
void check_packed(const char* name, const PackedWeight& weight);

/// For every use of a weight but as a router, which a GPU takes in float32 too.
void refuse_float32_on_gpu(const char* name, const PackedWeight& weight);

/// The memory of a weight that has passed `check_packed`.
void check_packed_data(CallCheck& check, const char* name, const PackedWeight& weight,
                       bool written = false);

/// The part of `check_packed_data` for a weight that is read in place.
void check_in_place(CallCheck& check, const char* name, const PackedWeight& weight);

/// Whether float activations of `type` can meet `weight`.
void check_activation_type(const char* name, DType type, const PackedWeight& weight);

/// `x` [rows, K] as the input of `weight`: floats, or 8-bit codes with `x_scales`.
void check_x(CallCheck& check, const TensorView& x, const TensorView& x_scales,
             const PackedWeight& weight);

void check_static_scales(CallCheck& check, const char* name, const TensorView& scales,
                         const PackedWeight& weight);

void check_routes(int64_t tokens, int64_t top_k);

/// Returns `options` with the group score decided.
RouteOptions check_routing(CallCheck& check, int64_t experts, const RouteOptions& options);

/// The same for `logits`, which it checks too.
RouteOptions check_routing(CallCheck& check, const TensorView& logits, const RouteOptions& options);

/// `ids` as the input of `plan`.
void check_plan_input(CallCheck& check, const TensorView& ids, int64_t num_experts);

/// Everything about the experts but their packed memory.
void check_experts(CallCheck& check, const Experts& experts);

}  // namespace turnout
