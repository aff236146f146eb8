#include "cuda/formats/int4_to_8.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {
namespace {

template <class T>
GemmKernels by_groups(const BlockLayout& block) {
  if (block.is_symmetric_group()) {
    return kernels_of<SymmetricInt4To8<T>, KernelTuning{.wide_width = 144, .chunk_blocks = 2}>();
  }
  return block.groups == 1 ? kernels_of<Int4To8<T, block_spans>, KernelTuning{.chunk_blocks = 2}>()
                           : kernels_of<Int4To8<T, 1>, KernelTuning{}>();
}

}  // namespace

GemmKernels int4_to_8_kernels(DType tokens, const BlockLayout& block) {
  return tokens == DType::int8 ? by_groups<tile::s8>(block) : by_groups<tile::e4m3>(block);
}

}  // namespace turnout::cuda::sm90
