// Tensor maps, and the copies that they describe.
#include <cuda.h>

#include <algorithm>
#include <cstring>

#include "machine/copy.h"
#include "machine/fault.h"
#include "machine/mbarrier.h"
#include "machine/scheduler.h"
#include "turnout/tile/ptx/copy.h"

namespace turnout::emulation {
namespace {

/// What a tensor map holds.
struct Tensor {
  static constexpr uint64_t valid = 0x54454E534F524D50;
  uint64_t tag;
  const uint8_t* data;
  int64_t rows;
  int64_t row_bytes;
  int64_t stride_bytes;
  uint32_t box_rows;
  uint32_t box_row_bytes;
  bool swizzled;
};
static_assert(sizeof(Tensor) <= sizeof(CUtensorMap));

bool within_driver_limits(const Tensor& tensor) {
  const auto within = [](int64_t value, int64_t most) { return value >= 1 && value <= most; };
  return tensor.data != nullptr && reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
         within(tensor.rows, int64_t{1} << 32) && within(tensor.row_bytes, int64_t{1} << 32) &&
         tensor.stride_bytes >= 0 && tensor.stride_bytes < int64_t{1} << 40 &&
         tensor.stride_bytes % 16 == 0 && within(tensor.box_rows, 256) &&
         within(tensor.box_row_bytes, 256) && tensor.box_row_bytes % 16 == 0 &&
         (!tensor.swizzled || tensor.box_row_bytes == 128);
}

void land_box(SharedMemory& shared, SharedAddress to, const Tensor& tensor, int64_t first_column,
              int64_t first_row) {
  for (int64_t row = first_row; row < first_row + tensor.box_rows; ++row) {
    for (uint32_t byte = 0; byte < tensor.box_row_bytes; byte += piece_bytes, to += piece_bytes) {
      const int64_t column = first_column + byte;
      uint8_t piece[piece_bytes] = {};
      if (row >= 0 && row < tensor.rows && column >= 0 && column < tensor.row_bytes) {
        std::memcpy(piece, tensor.data + row * tensor.stride_bytes + column,
                    std::min<int64_t>(piece_bytes, tensor.row_bytes - column));
      }
      shared.finish_write(tensor.swizzled ? swizzle_128(to) : to, piece, piece_bytes, Proxy::async);
    }
  }
}

}  // namespace
}  // namespace turnout::emulation

using namespace turnout::emulation;

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* data,
                                const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (rank != 2 || element_strides[0] != 1 || element_strides[1] != 1) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const Tensor tensor = {.tag = Tensor::valid,
                         .data = static_cast<const uint8_t*>(data),
                         .rows = static_cast<int64_t>(extents[1]),
                         .row_bytes = static_cast<int64_t>(extents[0]),
                         .stride_bytes = static_cast<int64_t>(strides[0]),
                         .box_rows = box[1],
                         .box_row_bytes = box[0],
                         .swizzled = swizzle == CU_TENSOR_MAP_SWIZZLE_128B};
  if (!within_driver_limits(tensor)) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(map, &tensor, sizeof(tensor));
  return CUDA_SUCCESS;
}

namespace turnout::tile::ptx {

void tensor_copy_2d(SharedAddress to, const TensorMap* map, int column, int row,
                    SharedAddress barrier) {
  Tensor tensor;
  std::memcpy(&tensor, map, sizeof(tensor));
  if (tensor.tag != Tensor::valid) fault("tensor_copy_2d got a map that was never encoded");
  if (column % 16 != 0) fault("tensor_copy_2d starts at column ", column, ", not a multiple of 16");
  Block& block = *current->block;
  find_mbarrier(block, barrier);
  const uint32_t bytes = tensor.box_rows * tensor.box_row_bytes;
  block.shared.start_write(to, bytes, 128, "tensor_copy_2d");
  after_copy([=, &block] {
    land_box(block.shared, to, tensor, column, row);
    expect_bytes(barrier_of_landed_copy(block, barrier), -int64_t{bytes});
  });
}

}  // namespace turnout::tile::ptx
