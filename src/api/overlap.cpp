#include "api/overlap.h"

namespace turnout {
namespace {

/// With addresses taken modulo `period_bytes`, the width of the window that holds every element.
int64_t window_bytes(const TensorView& tensor, int64_t period_bytes) {
  const int64_t size = element_bytes(tensor.dtype);
  int64_t width = size;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] > 1) {
      width += (tensor.shape[axis] - 1) * (tensor.strides[axis] * size % period_bytes);
    }
  }
  return width;
}

/// Tries each stride of `first` as the period in which the two take turns.
bool take_turns(const TensorView& first, const TensorView& second) {
  const int64_t distance =
      reinterpret_cast<intptr_t>(second.data) - reinterpret_cast<intptr_t>(first.data);
  for (int axis = 0; axis < first.rank; ++axis) {
    if (first.shape[axis] == 1 || first.strides[axis] == 0) continue;
    const int64_t period = first.strides[axis] * element_bytes(first.dtype);
    const int64_t start = (distance % period + period) % period;
    if (window_bytes(first, period) <= start && window_bytes(second, period) <= period - start) {
      return true;
    }
  }
  return false;
}

}  // namespace

int64_t extent_bytes(const TensorView& tensor) {
  int64_t elements = 1;
  bool empty = false;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] < 0 || tensor.strides[axis] < 0) return -1;
    empty |= tensor.shape[axis] == 0;
    int64_t step = 0;
    if (__builtin_mul_overflow(tensor.shape[axis] - 1, tensor.strides[axis], &step) ||
        __builtin_add_overflow(elements, step, &elements)) {
      return -1;
    }
  }
  if (empty) return 0;
  int64_t bytes = 0;
  return __builtin_mul_overflow(elements, element_bytes(tensor.dtype), &bytes) ? -1 : bytes;
}

bool overlaps_itself(const TensorView& tensor) {
  // Each stride must step over everything that the smaller strides reach.
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    int64_t reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other != axis && tensor.strides[other] <= tensor.strides[axis]) {
        reach += (tensor.shape[other] - 1) * tensor.strides[other];
      }
    }
    if (tensor.strides[axis] <= reach) return true;
  }
  return false;
}

bool interleaved(const TensorView& first, const TensorView& second) {
  return take_turns(first, second) || take_turns(second, first);
}

bool has_no_gaps(const TensorView& tensor) {
  if (extent_bytes(tensor) == 0) return true;
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

bool same_elements(const TensorView& first, const TensorView& second) {
  if (first.data != second.data || first.dtype != second.dtype || first.rank != second.rank) {
    return false;
  }
  for (int axis = 0; axis < first.rank; ++axis) {
    if (first.shape[axis] != second.shape[axis]) return false;
    if (first.shape[axis] != 1 && first.strides[axis] != second.strides[axis]) return false;
  }
  return true;
}

}  // namespace turnout
