#include "cuda/formats/strided.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {

template <class T, bool Transposed>
inline constexpr KernelTuning tuning_of<Strided<T, Transposed>> = {.wide_width = 160};

template GemmKernels Instances::kernels<Strided<tile::bf16, false>>();
template GemmKernels Instances::kernels<Strided<tile::bf16, true>>();
template GemmKernels Instances::kernels<Strided<tile::f16, false>>();
template GemmKernels Instances::kernels<Strided<tile::f16, true>>();

}  // namespace turnout::cuda::sm90
