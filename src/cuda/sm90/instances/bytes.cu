#include "cuda/formats/bytes.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {
namespace {

template <class T>
GemmKernels by_code(DType code) {
  constexpr KernelTuning tuning = {.dequantizes_lightly = false};
  return code == DType::int8 ? kernels_of<Bytes<T, tile::s8>, tuning>()
                             : kernels_of<Bytes<T, tile::e4m3>, tuning>();
}

}  // namespace

GemmKernels byte_kernels(DType code, DType tokens) {
  return tokens == DType::bfloat16 ? by_code<tile::bf16>(code) : by_code<tile::f16>(code);
}

}  // namespace turnout::cuda::sm90
