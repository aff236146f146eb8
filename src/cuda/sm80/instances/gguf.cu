#include "cuda/formats/gguf.cuh"
#include "cuda/sm80/instances/kernels_of.cuh"

namespace turnout::cuda::sm80 {

template GemmKernels Instances::kernels<GgufCodes<tile::bf16, 4>>();
template GemmKernels Instances::kernels<GgufCodes<tile::bf16, 5>>();
template GemmKernels Instances::kernels<GgufCodes<tile::bf16, 6>>();
template GemmKernels Instances::kernels<GgufCodes<tile::f16, 4>>();
template GemmKernels Instances::kernels<GgufCodes<tile::f16, 5>>();
template GemmKernels Instances::kernels<GgufCodes<tile::f16, 6>>();

}  // namespace turnout::cuda::sm80
