#include "cuda/formats/int4.cuh"
#include "cuda/sm80/instances/kernels_of.cuh"

namespace turnout::cuda::sm80 {

template GemmKernels Instances::kernels<GroupedInt4<tile::bf16, false, true>>();
template GemmKernels Instances::kernels<GroupedInt4<tile::bf16, true, true>>();
template GemmKernels Instances::kernels<GroupedInt4<tile::bf16, false, false>>();
template GemmKernels Instances::kernels<GroupedInt4<tile::bf16, true, false>>();
template GemmKernels Instances::kernels<GroupedInt4<tile::f16, false, false>>();
template GemmKernels Instances::kernels<GroupedInt4<tile::f16, true, false>>();

}  // namespace turnout::cuda::sm80
