#include "cuda/formats/int4.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {

template <class T, bool SmallGroups, bool Symmetric>
inline constexpr KernelTuning tuning_of<GroupedInt4<T, SmallGroups, Symmetric>> = {
    .wide_width = 160, .chunk_blocks = 2};

template GemmKernels Instances::kernels<GroupedInt4<tile::bf16, false, true>>();
template GemmKernels Instances::kernels<GroupedInt4<tile::bf16, true, true>>();
template GemmKernels Instances::kernels<GroupedInt4<tile::bf16, false, false>>();
template GemmKernels Instances::kernels<GroupedInt4<tile::bf16, true, false>>();
template GemmKernels Instances::kernels<GroupedInt4<tile::f16, false, false>>();
template GemmKernels Instances::kernels<GroupedInt4<tile::f16, true, false>>();

}  // namespace turnout::cuda::sm90
