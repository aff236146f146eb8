#include "cuda/formats/fp4.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {

template <class T, ScaleKind Kind>
inline constexpr KernelTuning tuning_of<Fp4<T, Kind>> = {
    .wide_width = 160, .chunk_blocks = 2, .dequantizes_lightly = tile::same_type<T, tile::bf16>};

template GemmKernels Instances::kernels<Fp4<tile::bf16, ScaleKind::e8m0>>();
template GemmKernels Instances::kernels<Fp4<tile::bf16, ScaleKind::e4m3>>();
template GemmKernels Instances::kernels<Fp4<tile::f16, ScaleKind::e8m0>>();
template GemmKernels Instances::kernels<Fp4<tile::f16, ScaleKind::e4m3>>();

}  // namespace turnout::cuda::sm90
