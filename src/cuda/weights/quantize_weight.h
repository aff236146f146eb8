// Round-to-nearest weight quantization on the GPU, with the same codes as on the CPU.
#pragma once

#include <cuda_runtime.h>

#include "turnout/tensor.h"
#include "turnout/weight.h"

namespace turnout::cuda {

/// See `turnout::quantize`. The tensors' device is current.
void quantize_weight(const WeightView& quantized, const TensorView& source, cudaStream_t stream);

}  // namespace turnout::cuda
