#include "cuda/formats/int4_to_8.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {

template <class T>
inline constexpr KernelTuning tuning_of<SymmetricInt4To8<T>> = {.wide_width = 144,
                                                                .chunk_blocks = 2};
template <class T>
inline constexpr KernelTuning tuning_of<Int4To8<T, block_spans>> = {.chunk_blocks = 2};

template GemmKernels Instances::kernels<SymmetricInt4To8<tile::s8>>();
template GemmKernels Instances::kernels<Int4To8<tile::s8, block_spans>>();
template GemmKernels Instances::kernels<Int4To8<tile::s8, 1>>();
template GemmKernels Instances::kernels<SymmetricInt4To8<tile::e4m3>>();
template GemmKernels Instances::kernels<Int4To8<tile::e4m3, block_spans>>();
template GemmKernels Instances::kernels<Int4To8<tile::e4m3, 1>>();

}  // namespace turnout::cuda::sm90
