// targets.cmake gives this file a flag of its own.
#include "cuda/formats/passthrough.cuh"
#include "cuda/sm80/instances/kernels_of.cuh"

namespace turnout::cuda::sm80 {

template GemmKernels Instances::kernels<Passthrough<tile::e4m3, true>>();

}  // namespace turnout::cuda::sm80
