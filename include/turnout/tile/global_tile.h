// Row-major matrices in global memory, and the two ways to load their rows into a SwizzledTile.
#pragma once

#include "turnout/tile/ptx/copy.h"
#include "turnout/tile/shared_tile.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

/// `data` and `stride_bytes` are multiples of 16. Bytes past `row_bytes` load as zeros.
struct GlobalRows {
  const uint8_t* data;
  int64_t stride_bytes;
  int32_t row_bytes;
};

namespace thread {

/// Starts a copy of one 16-byte piece of any row. It completes as `ptx::cp_async_arrive` says.
TURNOUT_DEVICE void load_piece(SharedAddress to, const GlobalRows& from, int row, int byte) {
  const int left = from.row_bytes - byte;
  const int present = left < 0 ? 0 : (left > 16 ? 16 : left);
  ptx::cp_async_16(to, from.data + row * from.stride_bytes + (present > 0 ? byte : 0), present);
}

/// Starts a tensor copy of one box of consecutive rows to row `tile_row`, a multiple of 8. `from`
/// describes bytes, in boxes of 128 by some rows, swizzled.
template <class T>
TURNOUT_DEVICE void load_box(SwizzledTile<T> to, int tile_row, const TensorMap& from, int row,
                             int byte, SharedAddress barrier) {
  ptx::tensor_copy_2d(to.address + tile_row * slab_bytes, &from, byte, row, barrier);
}

}  // namespace thread
}  // namespace turnout::tile
