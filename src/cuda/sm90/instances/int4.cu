#include "cuda/formats/int4.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {
namespace {

constexpr KernelTuning plain_tuning = {.wide_width = 160, .chunk_blocks = 2};

template <class T>
GemmKernels by_groups(bool plain) {
  return plain ? kernels_of<Int4<T, true>, plain_tuning>()
               : kernels_of<Int4<T, false>, KernelTuning{}>();
}

}  // namespace

GemmKernels int4_kernels(DType tokens, const BlockLayout& block) {
  const bool plain = block.groups == 1 && block.scale_type == tokens;
  if (plain && tokens == DType::bfloat16 && block.zero_offset == 0) {
    return kernels_of<SymmetricInt4, plain_tuning>();
  }
  return tokens == DType::bfloat16 ? by_groups<tile::bf16>(plain) : by_groups<tile::f16>(plain);
}

}  // namespace turnout::cuda::sm90
