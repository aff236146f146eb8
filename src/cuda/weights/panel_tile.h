// The codes of a block that wgmma reads itself.
#pragma once

#include "cuda/common/device.cuh"

namespace turnout::cuda {

/// Rows of 128 bytes as [group of 8 rows][16 bytes of each][row]. Unlike a SwizzledTile it may
/// start on any multiple of 16 bytes, and two of them back to back are one of twice the rows.
template <class T>
struct PanelTile {
  static constexpr int piece_bytes = 8 * 16;
  static constexpr int group_bytes = 8 * tile::slab_bytes;

  tile::SharedAddress address;

  __host__ __device__ static constexpr int offset(int row, int byte) {
    return row / 8 * group_bytes + byte / 16 * piece_bytes + row % 8 * 16 + byte % 16;
  }

  TURNOUT_DEVICE Descriptor<T> step(int index) const {
    return {tile::detail::descriptor_bits((address >> 4) + index * (2 * piece_bytes >> 4),
                                          piece_bytes, group_bytes, false)};
  }
};

}  // namespace turnout::cuda
