// The GEMMs that give a layer its logits: the router's, and that of the shared expert's gate.
#pragma once

#include <cuda_runtime.h>

#include "core/backend.h"
#include "cuda/common/matrix.h"
#include "cuda/family.h"

namespace turnout::cuda {

/// Whether a router's sums are split along K, into the blocks of its layout. Each block is summed
/// from zero, and those sums are added in order. That lets many warps share a row for a few tokens,
/// and a GEMM that promotes each block gives the same bits for many.
bool splits_inputs(const PackedWeight& router);

/// Whether the router's kernel can read `x` where it lies.
bool has_whole_pieces(const Matrix& x, const PackedWeight& weight);

/// Whether `run_routers` can take the call as it is, and is faster than a GEMM.
bool suits_router_kernel(const LinearCall& call, const Gpu& gpu);

/// One launch for both, which have one format. Either may be null. `x` has their tokens, in rows
/// that are aligned and padded to 16 bytes. This is the only kernel for float32 weights.
void run_routers(const LinearCall* router, const LinearCall* gate, const Matrix& x, const Gpu& gpu,
                 cudaStream_t stream);

}  // namespace turnout::cuda
