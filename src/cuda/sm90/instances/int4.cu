#include "cuda/formats/int4.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {

GemmKernels int4_kernels(DType tokens) {
  return tokens == DType::bfloat16 ? kernels_of<Int4<tile::bf16>, KernelTuning{}>()
                                   : kernels_of<Int4<tile::f16>, KernelTuning{}>();
}

}  // namespace turnout::cuda::sm90
