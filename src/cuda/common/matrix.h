// The arrays that kernels take: a strided matrix of any element type, and one in shared memory.
#pragma once

#include <cstdint>

#include "core/numbers.h"
#include "core/portable.h"
#include "turnout/tensor.h"

namespace turnout::cuda {

struct Matrix {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  TURNOUT_HOST_DEVICE bool present() const { return data != nullptr; }

  TURNOUT_HOST_DEVICE int64_t index(int64_t row, int64_t column) const {
    return row * row_stride + column * column_stride;
  }

  template <class T>
  TURNOUT_HOST_DEVICE T& at(int64_t row, int64_t column) const {
    return static_cast<T*>(data)[index(row, column)];
  }

  TURNOUT_HOST_DEVICE float real(int64_t row, int64_t column) const {
    return load_float(data, dtype, index(row, column));
  }

  TURNOUT_HOST_DEVICE const void* address(int64_t row, int64_t column) const {
    return static_cast<const uint8_t*>(data) + index(row, column) * element_bytes(dtype);
  }

  /// A float's bits, or zero if the matrix is absent. Nothing waits for them until `widen_bits`.
  TURNOUT_HOST_DEVICE uint32_t bits(int64_t row, int64_t column) const {
    if (!present()) return 0;
    return dtype == DType::float32 ? at<uint32_t>(row, column) : at<uint16_t>(row, column);
  }

  TURNOUT_HOST_DEVICE int64_t integer(int64_t row, int64_t column) const {
    return dtype == DType::int64 ? at<int64_t>(row, column) : at<int32_t>(row, column);
  }
};

/// A vector becomes one column.
inline Matrix matrix_of(const TensorView& tensor) {
  if (!tensor.present()) return {};
  return {tensor.data, tensor.dtype, tensor.strides[0], tensor.rank > 1 ? tensor.strides[1] : 0};
}

/// Whether each row is a run of memory that starts on a multiple of 16 bytes.
inline bool has_aligned_rows(const Matrix& matrix) {
  return matrix.column_stride == 1 && reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 &&
         matrix.row_stride * element_bytes(matrix.dtype) % 16 == 0;
}

/// [depth][row][byte], with strides in bytes.
struct ByteTensor {
  const void* data = nullptr;
  int64_t row_bytes = 0;
  int64_t rows = 0;
  int64_t row_stride = 0;
  int64_t depth = 1;
  int64_t depth_stride = 0;
};

/// Part of a layout of shared memory that the host computes for a kernel.
struct SharedArray {
  int32_t offset = 0;
  int32_t item_bytes = 0;

  TURNOUT_HOST_DEVICE int at(int index) const { return offset + index * item_bytes; }
};

}  // namespace turnout::cuda
