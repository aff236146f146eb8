#include "cuda/formats/strided.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda::sm90 {
namespace {

template <class T>
GemmKernels by_order(Order order) {
  constexpr KernelTuning tuning = {.wide_width = 160};
  return order == Order::strided_rows ? kernels_of<Strided<T, false>, tuning>()
                                      : kernels_of<Strided<T, true>, tuning>();
}

}  // namespace

GemmKernels strided_kernels(DType code, Order order) {
  return code == DType::bfloat16 ? by_order<tile::bf16>(order) : by_order<tile::f16>(order);
}

}  // namespace turnout::cuda::sm90
