// The steps of core/messages.h. The tensors' device is current.
#pragma once

#include <cuda_runtime.h>

#include "core/messages.h"

namespace turnout::cuda {

void address_routes(const AddressCall& call, cudaStream_t stream);
void pack_messages(const PackCall& call, cudaStream_t stream);
void combine_results(const CombineCall& call, cudaStream_t stream);

}  // namespace turnout::cuda
