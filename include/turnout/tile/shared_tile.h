// K-major tiles in shared memory, in the two layouts that wgmma reads without bank conflicts.
#pragma once

#include "turnout/tile/register_tile.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

inline constexpr int step_bytes = 32;  ///< What one wgmma takes of a row.
inline constexpr int slab_steps = slab_bytes / step_bytes;

namespace detail {

/// `across` is the distance in bytes between neighbouring 16-byte pieces of a row, and `down` the
/// distance between groups of eight rows. `units` is the address in units of 16 bytes.
TURNOUT_DEVICE uint64_t descriptor_bits(uint32_t units, uint32_t across, uint32_t down,
                                        bool swizzled) {
  const uint32_t low = units + (across >> 4 << 16);
  const uint32_t high = (down >> 4) | (swizzled ? 1U << 30 : 0U);
  return uint64_t{high} << 32 | low;
}

}  // namespace detail

/// Rows of 128 bytes, with the 16-byte pieces of row r permuted by r % 8, as tensor copies write
/// them. Starts on a multiple of 1,024 bytes.
template <class T>
struct SwizzledTile {
  SharedAddress address;

  __host__ __device__ static constexpr int offset(int row, int byte) {
    return row * slab_bytes + (byte ^ (row % 8 * 16));
  }

  TURNOUT_DEVICE Descriptor<T> step(int index) const {
    return {detail::descriptor_bits((address >> 4) + index * (step_bytes >> 4), 16, 8 * slab_bytes,
                                    true)};
  }
};

/// 64 rows of 128 bytes, stored 16 bytes of every row at a time. Unlike a SwizzledTile it may start
/// on any multiple of 16 bytes, so that scales can lie between tiles.
template <class T>
struct ColumnTile {
  static constexpr int column_bytes = 64 * 16;

  SharedAddress address;

  __host__ __device__ static constexpr int offset(int row, int byte) {
    return byte / 16 * column_bytes + row * 16 + byte % 16;
  }

  TURNOUT_DEVICE Descriptor<T> step(int index) const {
    return {detail::descriptor_bits((address >> 4) + index * (2 * column_bytes >> 4), column_bytes,
                                    8 * 16, false)};
  }
};

}  // namespace turnout::tile
