#include "cuda/formats/strided.cuh"
#include "cuda/sm80/instances/kernels_of.cuh"

namespace turnout::cuda::sm80 {

template GemmKernels Instances::kernels<Strided<tile::bf16, false>>();
template GemmKernels Instances::kernels<Strided<tile::bf16, true>>();
template GemmKernels Instances::kernels<Strided<tile::f16, false>>();
template GemmKernels Instances::kernels<Strided<tile::f16, true>>();

}  // namespace turnout::cuda::sm80
