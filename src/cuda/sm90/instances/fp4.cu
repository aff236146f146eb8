#include "cuda/formats/fp4.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {
namespace {

template <class T>
GemmKernels by_scale(ScaleKind scale) {
  constexpr KernelTuning tuning = {
      .wide_width = 160, .chunk_blocks = 2, .dequantizes_lightly = tile::same_type<T, tile::bf16>};
  return scale == ScaleKind::e8m0 ? kernels_of<Fp4<T, ScaleKind::e8m0>, tuning>()
                                  : kernels_of<Fp4<T, ScaleKind::e4m3>, tuning>();
}

}  // namespace

GemmKernels fp4_kernels(ScaleKind scale, DType tokens) {
  return tokens == DType::bfloat16 ? by_scale<tile::bf16>(scale) : by_scale<tile::f16>(scale);
}

}  // namespace turnout::cuda::sm90
