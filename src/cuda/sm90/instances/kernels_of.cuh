// Compiles every kernel for one format's policy.
#pragma once

#include "cuda/decode/kernel.cuh"
#include "cuda/sm90/kernel.cuh"
#include "cuda/sm90/kernels.h"

namespace turnout::cuda {

template <class Policy, class Schedule>
GemmKernel kernel_of() {
  return {.entry = gemm<Policy, Schedule>,
          .panels = Schedule::panels,
          .min_width = Schedule::min_width,
          .max_width = Schedule::max_width,
          .max_warpgroups = Schedule::max_warpgroups,
          .loader_warps = 1 + Schedule::token_warps,
          .epilogue_bytes = tile::same_type<Schedule, Unswapped>
                                ? 4 * sizeof(UnswappedStorage)
                                : sizeof(EpilogueStorage<Schedule>),
          .may_pair = may_pair<Policy, Schedule>};
}

template <class Policy>
GemmKernels kernels_of() {
  GemmKernel unswapped = {};
  if constexpr (Policy::unswaps) unswapped = kernel_of<Policy, Unswapped>();
  return {.streaming = kernel_of<Policy, Streaming>(),
          .wide = kernel_of<Policy, Wide<Policy::wide_width>>(),
          .unswapped = unswapped,
          .decode = decode<Policy>,
          .chunk_blocks = Policy::chunk_blocks,
          .slabs = Policy::slabs,
          .has_block_scales = Policy::has_block_scales};
}

}  // namespace turnout::cuda
