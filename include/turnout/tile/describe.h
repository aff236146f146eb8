// Makes TMA descriptors on the host. NVRTC cannot read this header, and no other includes it.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <string>

#include "turnout/error.h"
#include "turnout/tile/tma.h"

namespace turnout::tile {

/// Throws ValueError unless the tensor has elements, and its address and strides are multiples of
/// 16 bytes, as are its rows unless T is const. The driver is looked up at run time, so a program
/// need not link it.
template <class T, int... Extents>
Tma<T> describe(const Global<T, Extents...>& tensor) {
  static void* const encode = [] {
    void* found = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault,
                                     nullptr);
    if (found == nullptr) throw DeviceError("describe needs a driver for CUDA 12 or later");
    return found;
  }();
  if (same_type<T, detail::Plain<T>> && tensor.columns() * sizeof(T) % 16 != 0) {
    throw ValueError("the tensor has rows of " + std::to_string(tensor.columns() * sizeof(T)) +
                     " bytes, and TMA would store past their end; pad them to a multiple of 16, "
                     "make T const or pass the Global itself");
  }
  Tma<T> result = {{}, {tensor.batches(), tensor.depth(), tensor.rows(), tensor.columns()}};
  const auto count = [](int extent) { return static_cast<cuuint64_t>(extent); };
  // The driver checks even a stride that is never taken.
  const auto bytes = [](int extent, int64_t stride) {
    return static_cast<cuuint64_t>(extent > 1 ? stride * sizeof(T) : 16);
  };
  const cuuint64_t extents[] = {count(tensor.columns()) * sizeof(T), count(tensor.rows()),
                                count(tensor.depth()), count(tensor.batches())};
  const cuuint64_t strides[] = {bytes(tensor.rows(), tensor.row_stride()),
                                bytes(tensor.depth(), tensor.depth_stride()),
                                bytes(tensor.batches(), tensor.batch_stride())};
  const cuuint32_t box[] = {slab_bytes, Tma<T>::box_rows, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 4, const_cast<detail::Plain<T>*>(tensor.data()), extents,
      strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw ValueError("the driver refused (error " + std::to_string(status) + ") to describe " +
                     std::to_string(tensor.rows()) + " rows, " + std::to_string(strides[0]) +
                     " bytes apart; TMA needs a tensor that is not empty, with an address and "
                     "strides that are multiples of 16 bytes, so pad it or pass the Global itself");
  }
  result.map = __builtin_bit_cast(TensorMap, map);
  return result;
}

}  // namespace turnout::tile
