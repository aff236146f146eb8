#include "cuda/formats/int4.cuh"
#include "cuda/sm80/instances/kernels_of.cuh"

namespace turnout::cuda::sm80 {

template GemmKernels Instances::kernels<Int4<tile::bf16>>();
template GemmKernels Instances::kernels<Int4<tile::f16>>();

}  // namespace turnout::cuda::sm80
