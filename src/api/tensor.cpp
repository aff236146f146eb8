#include "turnout/tensor.h"

#include <algorithm>

#include "api/call_check.h"

namespace turnout {

TensorView view(const void* data, DType dtype, std::initializer_list<int64_t> shape,
                Device device) {
  check_range("the rank of shape", std::ssize(shape), 1, TensorView::max_rank);
  TensorView tensor = {.data = const_cast<void*>(data),
                       .dtype = dtype,
                       .device = device,
                       .rank = static_cast<int32_t>(shape.size())};
  std::ranges::copy(shape, tensor.shape);
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = stride;
    if (tensor.shape[axis] < 0 || __builtin_mul_overflow(stride, tensor.shape[axis], &stride)) {
      fail("shape has the size ", tensor.shape[axis], " on axis ", axis,
           "; no size may be negative, and their product must fit in 63 bits");
    }
  }
  return tensor;
}

}  // namespace turnout
