// Between a weight's source, its portable form and the layout of layout.h. The tensors' device is
// current.
#pragma once

#include <cuda_runtime.h>

#include "turnout/tensor.h"
#include "turnout/weight.h"

namespace turnout::cuda {

void prepack(const PackedWeight& packed, const WeightView& weight, const WeightView* gate,
             cudaStream_t stream);

void unpack(const WeightView& weight, const WeightView* gate, const PackedWeight& packed,
            cudaStream_t stream);

/// See `GpuBackend::look_up`. `source` is the table's format before `in_own_format`.
void look_up(const TensorView& out, const TensorView& ids, const PackedWeight& table, Format source,
             cudaStream_t stream);

/// Rounds to nearest, with the same codes as on the CPU. See `turnout::quantize`.
void quantize_weight(const WeightView& quantized, const TensorView& source, cudaStream_t stream);

}  // namespace turnout::cuda
