// Compiles Hopper's kernels for one format.
#pragma once

#include "cuda/sm90/config.h"
#include "cuda/sm90/decode_math.cuh"
#include "cuda/sm90/kernel.cuh"

namespace turnout::cuda::sm90 {

/// What the format's use of registers allows on Hopper. No value changes a result's bits.
struct KernelTuning {
  int wide_width = 128;  ///< The most tokens of a tile in the wide schedule.
  int chunk_blocks = 1;  ///< The blocks in a stage of the decode kernel: 1 or 2, up to 12 KB.
  bool dequantizes_lightly = true;  ///< Whether four fragments can be in flight, and not two.
  bool decodes = true;              ///< Whether experts can have the format.
};

/// A file of this folder may specialize these two before it instantiates `Instances::kernels`.
template <class F>
inline constexpr KernelTuning tuning_of = {};

template <class F>
struct OnHopper {
  using Format = F;
};

template <class F, int ChunkBlocks, bool DequantizesLightly>
struct Tuned : F {
  static constexpr int chunk_blocks = ChunkBlocks;
  static constexpr bool dequantizes_lightly = DequantizesLightly;
};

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
          .may_cluster = may_cluster<Policy, Schedule>};
}

template <class Chosen>
GemmKernels Instances::kernels() {
  using F = typename OnHopper<Chosen>::Format;
  constexpr KernelTuning tuning = tuning_of<Chosen>;
  static_assert(Dequantizer<F> || !F::in_registers);
  using Policy = Tuned<F, tuning.chunk_blocks, tuning.dequantizes_lightly>;
  using Math = std::conditional_t<has_mma_sync<Policy>, MmaSyncMath<Policy>, WgmmaMath<Policy>>;
  GemmKernel unswapped = {};
  if constexpr (F::has_block_scales) unswapped = kernel_of<Policy, Unswapped>();
  DecodeKernel decoder = {};
  if constexpr (tuning.decodes)
    decoder = {decode<Policy, Math>, Policy::chunk_blocks, has_mma_sync<Policy>};
  return {.streaming = kernel_of<Policy, Streaming>(),
          .wide = kernel_of<Policy, Wide<tuning.wide_width>>(),
          .unswapped = unswapped,
          .decode = decoder,
          .slabs = Policy::slabs,
          .has_block_scales = Policy::has_block_scales};
}

}  // namespace turnout::cuda::sm90
