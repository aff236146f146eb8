// The calls of core/training.h that take several launches. Their weights are `as_computed`.
#pragma once

#include "core/training.h"
#include "cuda/family.h"

namespace turnout::cuda {

/// These two are backend.cpp's. The second gives a weight the compute type that its GPU uses.
const Gpu& gpu_for(Device device);
PackedWeight computed_form(const PackedWeight& weight);

const TrainingBackend& training_backend();

void transposed_linear(const TransposedCall& call, const Scratch& scratch, const Gpu& gpu);

void adapted_experts(const AdaptedCall& call, const Scratch& scratch, const Gpu& gpu);

}  // namespace turnout::cuda
