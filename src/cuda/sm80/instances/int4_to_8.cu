#include "cuda/formats/int4_to_8.cuh"
#include "cuda/sm80/instances/kernels_of.cuh"

namespace turnout::cuda::sm80 {

template GemmKernels Instances::kernels<SymmetricInt4To8<tile::s8>>();
template GemmKernels Instances::kernels<Int4To8<tile::s8, block_spans>>();
template GemmKernels Instances::kernels<Int4To8<tile::s8, 1>>();
template GemmKernels Instances::kernels<SymmetricInt4To8<tile::e4m3>>();
template GemmKernels Instances::kernels<Int4To8<tile::e4m3, block_spans>>();
template GemmKernels Instances::kernels<Int4To8<tile::e4m3, 1>>();
template GemmKernels Instances::kernels<Int4ToGrouped8>();

}  // namespace turnout::cuda::sm80
