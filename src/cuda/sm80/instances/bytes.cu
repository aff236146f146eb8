#include "cuda/formats/bytes.cuh"
#include "cuda/sm80/instances/kernels_of.cuh"

namespace turnout::cuda::sm80 {

template GemmKernels Instances::kernels<Bytes<tile::bf16, tile::s8>>();
template GemmKernels Instances::kernels<Bytes<tile::bf16, tile::e4m3>>();
template GemmKernels Instances::kernels<Bytes<tile::f16, tile::s8>>();
template GemmKernels Instances::kernels<Bytes<tile::f16, tile::e4m3>>();

}  // namespace turnout::cuda::sm80
