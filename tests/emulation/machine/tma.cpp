// Tensor maps, and the copies that they describe.
#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>

#include "machine/copy.h"
#include "machine/fault.h"
#include "machine/mbarrier.h"
#include "machine/scheduler.h"
#include "turnout/tile/ptx/copy.h"

namespace turnout::emulation {
namespace {

constexpr uint32_t max_rank = 4;

/// Byte of a row, row, depth and batch.
using Coordinates = std::array<int64_t, max_rank>;

/// What a tensor map holds. Dimensions past its rank have an extent of 1.
struct Tensor {
  static constexpr uint64_t valid = 0x54454E534F524D50;
  uint64_t tag;
  uint8_t* data;
  Coordinates extents;
  Coordinates strides;
  uint32_t rank;
  uint32_t box_rows;
  uint32_t box_row_bytes;
  uint32_t swizzle_bytes;  ///< 0, 64 or 128
};
static_assert(sizeof(Tensor) <= sizeof(CUtensorMap));

/// Expires once all stores of its thread have read their boxes, or their launch has failed.
std::map<const Thread*, std::weak_ptr<void>> stores_in_flight;

bool within_driver_limits(const Tensor& tensor) {
  const auto within = [](int64_t value, int64_t most) { return value >= 1 && value <= most; };
  for (uint32_t i = 0; i < tensor.rank; ++i) {
    const int64_t stride = tensor.strides[i];
    if (!within(tensor.extents[i], int64_t{1} << 32)) return false;
    if (i > 0 && (stride < 0 || stride >= int64_t{1} << 40 || stride % 16 != 0)) return false;
  }
  return tensor.data != nullptr && reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
         within(tensor.box_rows, 256) && within(tensor.box_row_bytes, 256) &&
         tensor.box_row_bytes % 16 == 0 &&
         (tensor.swizzle_bytes == 0 || tensor.box_row_bytes == tensor.swizzle_bytes);
}

Tensor decode(const tile::TensorMap* map, uint32_t rank, const Coordinates& first) {
  Tensor tensor;
  std::memcpy(&tensor, map, sizeof(tensor));
  if (tensor.tag != Tensor::valid) fault("a TMA copy got a map that was never encoded");
  if (tensor.rank != rank) fault("a TMA copy of rank ", rank, " got a map of ", tensor.rank);
  if (first[0] % 16 != 0) {
    fault("a TMA copy starts at column ", first[0], ", not a multiple of 16");
  }
  return tensor;
}

/// Calls `visit` with each piece's shared address, its global one and how many of its bytes exist.
template <class Visit>
void for_each_piece(const Tensor& tensor, const Coordinates& first, SharedAddress box,
                    Visit visit) {
  for (uint32_t row = 0; row < tensor.box_rows; ++row) {
    for (uint32_t byte = 0; byte < tensor.box_row_bytes; byte += piece_bytes, box += piece_bytes) {
      const Coordinates at = {first[0] + byte, first[1] + row, first[2], first[3]};
      int64_t present = std::min<int64_t>(piece_bytes, tensor.extents[0] - at[0]);
      int64_t offset = 0;
      for (uint32_t i = 0; i < max_rank; ++i) {
        if (at[i] < 0 || at[i] >= tensor.extents[i]) present = 0;
        offset += at[i] * tensor.strides[i];
      }
      const SharedAddress swizzle = tensor.swizzle_bytes == 0 ? 0 : tensor.swizzle_bytes - 16;
      visit(box ^ (box >> 3 & swizzle), tensor.data + (present > 0 ? offset : 0), present);
    }
  }
}

void start_load(SharedAddress to, const tile::TensorMap* map, uint32_t rank,
                const Coordinates& first, SharedAddress barrier) {
  const Tensor tensor = decode(map, rank, first);
  Block& block = *current->block;
  find_mbarrier(block, barrier);
  const uint32_t bytes = tensor.box_rows * tensor.box_row_bytes;
  block.shared.start_write(to, bytes, 128, "a TMA copy");
  after_copy([=, &block] {
    for_each_piece(tensor, first, to, [&](SharedAddress place, uint8_t* global, int64_t present) {
      uint8_t piece[piece_bytes] = {};
      std::memcpy(piece, global, present);
      block.shared.finish_write(place, piece, piece_bytes, Proxy::async);
    });
    expect_bytes(barrier_of_landed_copy(block, barrier), -int64_t{bytes});
  });
}

}  // namespace
}  // namespace turnout::emulation

using namespace turnout::emulation;

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* data,
                                const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (rank < 2 || rank > max_rank) return CUDA_ERROR_INVALID_VALUE;
  Tensor tensor = {.tag = Tensor::valid,
                   .data = static_cast<uint8_t*>(data),
                   .extents = {1, 1, 1, 1},
                   .strides = {1, 0, 0, 0},
                   .rank = rank,
                   .box_rows = box[1],
                   .box_row_bytes = box[0],
                   .swizzle_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0U : 16U << swizzle};
  for (uint32_t i = 0; i < rank; ++i) {
    if (element_strides[i] != 1 || (i >= 2 && box[i] != 1)) return CUDA_ERROR_INVALID_VALUE;
    tensor.extents[i] = static_cast<int64_t>(extents[i]);
    if (i > 0) tensor.strides[i] = static_cast<int64_t>(strides[i - 1]);
  }
  if (!within_driver_limits(tensor)) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(map, &tensor, sizeof(tensor));
  return CUDA_SUCCESS;
}

namespace turnout::tile::ptx {

void tma_load_2d(SharedAddress to, const TensorMap* map, int column, int row,
                 SharedAddress barrier) {
  start_load(to, map, 2, {column, row, 0, 0}, barrier);
}

void tma_load_3d(SharedAddress to, const TensorMap* map, int column, int row, int depth,
                 SharedAddress barrier, Eviction /*eviction*/) {
  start_load(to, map, 3, {column, row, depth, 0}, barrier);
}

void tma_load_4d(SharedAddress to, const TensorMap* map, int column, int row, int depth, int batch,
                 SharedAddress barrier) {
  start_load(to, map, 4, {column, row, depth, batch}, barrier);
}

void tma_store_4d(const TensorMap* map, int column, int row, int depth, int batch,
                  SharedAddress from) {
  const Coordinates first = {column, row, depth, batch};
  const Tensor tensor = decode(map, 4, first);
  if (std::ranges::min(first) < 0) fault("a tensor store got a negative coordinate");
  if (tensor.extents[0] % piece_bytes != 0) fault("a tensor store would write past a row's end");
  Block& block = *current->block;
  block.shared.at(from, tensor.box_rows * tensor.box_row_bytes, 128, "a tensor store");
  std::shared_ptr<void> in_flight = stores_in_flight[current].lock();
  if (!in_flight) stores_in_flight[current] = in_flight = std::make_shared<bool>();
  after_copy([=, &block, start = block.shared.moment(), held = in_flight] {
    if (block.live_threads == 0) fault("the block ended before a tensor store had read its box");
    for_each_piece(tensor, first, from, [&](SharedAddress place, uint8_t* global, int64_t present) {
      uint8_t piece[piece_bytes];
      block.shared.read_operand(piece, place, start);
      std::memcpy(global, piece, present);
    });
  });
}

void tma_store_wait() {
  while (!stores_in_flight[current].expired()) step_aside();
}

}  // namespace turnout::tile::ptx
