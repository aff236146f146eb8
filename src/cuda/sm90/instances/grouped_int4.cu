#include "cuda/formats/int4.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {
namespace {

template <class T, bool Symmetric>
GemmKernels by_groups(const BlockLayout& block) {
  constexpr KernelTuning tuning = {.wide_width = 160, .chunk_blocks = 2};
  return block.groups > 1 ? kernels_of<GroupedInt4<T, true, Symmetric>, tuning>()
                          : kernels_of<GroupedInt4<T, false, Symmetric>, tuning>();
}

}  // namespace

GemmKernels grouped_int4_kernels(const BlockLayout& block) {
  if (block.scale_type == DType::float16) return by_groups<tile::f16, false>(block);
  return block.zero_offset == 0 ? by_groups<tile::bf16, true>(block)
                                : by_groups<tile::bf16, false>(block);
}

}  // namespace turnout::cuda::sm90
