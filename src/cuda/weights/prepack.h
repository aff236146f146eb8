// Between the portable form of a weight and the layout of cuda/weights/layout.h.
#pragma once

#include <cuda_runtime.h>

#include "turnout/weight.h"

namespace turnout::cuda {

void prepack(const PackedWeight& packed, const WeightView& weight, const WeightView* gate,
             cudaStream_t stream);

void unpack(const WeightView& weight, const WeightView* gate, const PackedWeight& packed,
            cudaStream_t stream);

}  // namespace turnout::cuda
