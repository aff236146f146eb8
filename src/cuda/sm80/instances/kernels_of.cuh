// Compiles the kernels on mma.sync for one format.
#pragma once

#include "cuda/sm80/config.h"
#include "cuda/sm80/decode_math.cuh"
#include "cuda/sm80/kernel.cuh"

namespace turnout::cuda::sm80 {

template <class F>
struct OnMmaSync : F {
  static constexpr bool has_wgmma = false;
  static constexpr int chunk_blocks = code_bytes / F::block_code_bytes;
};

/// The most tokens for which the format's registers do not spill. It changes no result's bits.
template <class F>
inline constexpr int wide_width = tile::same_type<typename F::Element, tile::e4m3>
                                      ? 64
                                      : (F::promote_steps == 0 && !F::is_strided ? 96 : 80);

template <class Policy, class Schedule>
GemmKernel kernel_of() {
  static_assert(sizeof(EpilogueStorage<Schedule>) % 32 == 0, "for the swizzle of `store_halves`");
  return {.entry = gemm<Policy, Schedule>,
          .panels = Schedule::panels,
          .min_width = Schedule::min_width,
          .max_width = Schedule::max_width,
          .max_warpgroups = Schedule::max_warpgroups,
          .epilogue_bytes = sizeof(EpilogueStorage<Schedule>)};
}

template <class F>
GemmKernels Instances::kernels() {
  using Policy = OnMmaSync<F>;
  using Element = typename F::Element;
  static_assert(Dequantizer<F>);
  DecodeKernel decoder = {};
  if constexpr (Element::bytes == 1) {
    decoder = {decode<Policy, ByteMath<Policy>>, Policy::chunk_blocks, true};
  } else if constexpr (F::promote_steps == 0) {  // Otherwise it is a router's.
    decoder = {decode<Policy, MmaSyncMath<Policy>>, Policy::chunk_blocks, true};
  }
  return {.streaming = kernel_of<Policy, Streaming>(),
          .wide = kernel_of<Policy, Wide<wide_width<F>>>(),
          .decode = decoder,
          .slabs = Policy::slabs,
          .token_groups = token_groups<Policy>};
}

}  // namespace turnout::cuda::sm80
