#include "cuda/formats/gguf.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {

template <class T, int Bits>
inline constexpr KernelTuning tuning_of<GgufCodes<T, Bits>> = {
    .wide_width = 160, .chunk_blocks = Bits < 6 ? 2 : 1, .dequantizes_lightly = Bits == 4};

template GemmKernels Instances::kernels<GgufCodes<tile::bf16, 4>>();
template GemmKernels Instances::kernels<GgufCodes<tile::bf16, 5>>();
template GemmKernels Instances::kernels<GgufCodes<tile::bf16, 6>>();
template GemmKernels Instances::kernels<GgufCodes<tile::f16, 4>>();
template GemmKernels Instances::kernels<GgufCodes<tile::f16, 5>>();
template GemmKernels Instances::kernels<GgufCodes<tile::f16, 6>>();

}  // namespace turnout::cuda::sm90
