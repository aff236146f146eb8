// The two ways to load rows of a matrix in global memory into a SwizzledTile.
#pragma once

#include "turnout/tile/ptx/copy.h"
#include "turnout/tile/shared_tile.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

namespace thread {

/// Starts a copy of one 16-byte piece of any row. It completes as `ptx::cp_async_arrive` says.
TURNOUT_DEVICE void load_piece(SharedAddress to, const GlobalRows& from, int row, int byte) {
  const int left = from.row_bytes - byte;
  const int present = left < 0 ? 0 : (left > 16 ? 16 : left);
  ptx::cp_async_16(to, from.data + (present > 0 ? byte : 0) + int64_t{row} * from.stride_bytes,
                   present);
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
