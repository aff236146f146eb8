#include "cuda/formats/passthrough.cuh"
#include "cuda/sm80/instances/kernels_of.cuh"

namespace turnout::cuda::sm80 {

template GemmKernels Instances::kernels<Passthrough<tile::bf16, false>>();
template GemmKernels Instances::kernels<Passthrough<tile::f16, false>>();
template GemmKernels Instances::kernels<Passthrough<tile::s8, false>>();
template GemmKernels Instances::kernels<Passthrough<tile::e4m3, false>>();
template GemmKernels Instances::kernels<SplitInputs<tile::bf16>>();
template GemmKernels Instances::kernels<SplitInputs<tile::f16>>();

}  // namespace turnout::cuda::sm80
