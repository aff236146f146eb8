// Optional: views of libtorch's tensors. It includes nothing of torch's, so it serves both
// torch::Tensor and torch::stable::Tensor, and Turnout itself never links against torch.
#pragma once

#include <cstdint>
#include <string>

#include "turnout/error.h"
#include "turnout/tensor.h"

namespace turnout {
namespace detail {

template <class ScalarType>
DType from_scalar_type(ScalarType type) {
  switch (type) {
    case ScalarType::Float: return DType::float32;
    case ScalarType::BFloat16: return DType::bfloat16;
    case ScalarType::Half: return DType::float16;
    case ScalarType::Float8_e4m3fn: return DType::float8_e4m3;
    case ScalarType::Char: return DType::int8;
    case ScalarType::Byte: return DType::uint8;
    case ScalarType::Int: return DType::int32;
    case ScalarType::Long: return DType::int64;
    default:
      throw TypeError(std::string("a tensor has type ") + toString(type) +
                      "; use Float, BFloat16, Half, Float8_e4m3fn, Char, Byte, Int or Long");
  }
}

}  // namespace detail

/// The memory, type, device, shape and strides of a torch tensor, which must outlive the view's
/// use. An undefined tensor gives the view that stands for an optional argument left out.
template <class Tensor>
TensorView view(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const auto rank = static_cast<int32_t>(tensor.dim());
  if (rank < 1 || rank > TensorView::max_rank) {
    throw ValueError("a tensor has " + std::to_string(rank) + " dimensions; reshape it to 1 to " +
                     std::to_string(TensorView::max_rank));
  }
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    throw ValueError("a tensor is on a device that Turnout does not use; move it to CPU or CUDA");
  }
  TensorView result = {.data = tensor.data_ptr(),
                       .dtype = detail::from_scalar_type(tensor.scalar_type()),
                       .rank = rank};
  if (tensor.is_cuda()) result.device = {DeviceType::cuda, tensor.device().index()};
  for (int32_t axis = 0; axis < rank; ++axis) {
    result.shape[axis] = tensor.size(axis);
    result.strides[axis] = tensor.stride(axis);
  }
  return result;
}

}  // namespace turnout
