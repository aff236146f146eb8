// Pieces and boxes of a matrix in global memory, for kernels that schedule each copy themselves.
#pragma once

#include "turnout/tile/ptx/copy.h"
#include "turnout/tile/shared_tile.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

namespace thread {

/// Starts a copy of the 16 bytes at `byte + further` of any row, which complete as
/// `ptx::cp_async_arrive` says. `Whole` promises that all lie within the row; copies that differ
/// only in a constant `further` then share their address arithmetic.
template <bool Whole>
TURNOUT_DEVICE void load_piece(SharedAddress to, const GlobalRows& from, int row, int byte,
                               int further = 0) {
  const int present = Whole ? 16 : min(max(from.row_bytes - byte - further, 0), 16);
  const uint8_t* start = from.data + (present > 0 ? byte : -further);
  const uint64_t distance =
      uint64_t{static_cast<uint32_t>(row)} * static_cast<uint32_t>(from.stride_bytes);
  ptx::cp_async_16(to, start + distance + further, present);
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
