#include "cuda/formats/fp4.cuh"
#include "cuda/sm80/instances/kernels_of.cuh"

namespace turnout::cuda::sm80 {

template GemmKernels Instances::kernels<Fp4<tile::bf16, ScaleKind::e8m0>>();
template GemmKernels Instances::kernels<Fp4<tile::bf16, ScaleKind::e4m3>>();
template GemmKernels Instances::kernels<Fp4<tile::f16, ScaleKind::e8m0>>();
template GemmKernels Instances::kernels<Fp4<tile::f16, ScaleKind::e4m3>>();

}  // namespace turnout::cuda::sm80
