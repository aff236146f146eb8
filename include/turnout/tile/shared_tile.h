// Tiles and vectors in shared memory, in the layouts that wgmma reads without bank conflicts.
#pragma once

#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/register_tile.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

/// The storage of a tile: a SwizzledTile for each 128 bytes of a row.
template <class T, int Rows, int Columns>
struct alignas(1024) SharedTile {
  static_assert(detail::is_element<T>, "a SharedTile holds float, int32_t, bf16, f16, e4m3 or s8");
  static_assert(Rows > 0 && Rows % 8 == 0, "a SharedTile's rows are a multiple of 8");
  static_assert(Columns > 0 && Columns * sizeof(T) % slab_bytes == 0,
                "a SharedTile's row is a multiple of 128 bytes");
  using Element = T;
  static constexpr int rows = Rows;
  static constexpr int columns = Columns;
  static constexpr int slab_columns = slab_bytes / sizeof(T);
  static constexpr int slabs = Columns / slab_columns;

  /// One thread's access to one element. Ordering it with those of others is up to the caller.
  TURNOUT_DEVICE T& operator()(int row, int column) { return storage[index(row, column)]; }
  TURNOUT_DEVICE const T& operator()(int row, int column) const {
    return storage[index(row, column)];
  }

  TURNOUT_DEVICE detail::SwizzledTile<T> slab(int which) const {
    return {ptx::shared_address(storage) + which * Rows * slab_bytes};
  }

  T storage[Rows * Columns];

 private:
  static TURNOUT_DEVICE unsigned index(unsigned row, unsigned column) {
    const unsigned byte = detail::SwizzledTile<T>::offset(row, column % slab_columns * sizeof(T));
    return column / slab_columns * Rows * slab_columns + byte / sizeof(T);
  }
};

template <class T, int Length>
struct alignas(16) SharedVector {
  static_assert(detail::is_element<T>,
                "a SharedVector holds float, int32_t, bf16, f16, e4m3 or s8");
  using Element = T;
  static constexpr int length = Length;

  TURNOUT_DEVICE T& operator[](int index) { return storage[index]; }
  TURNOUT_DEVICE const T& operator[](int index) const { return storage[index]; }

  T storage[Length];
};

/// The block's one T, such as a struct of tiles. It starts undefined. The memory is static, so a
/// launch need not ask for any, which tinygrad cannot.
template <class T>
TURNOUT_DEVICE T& shared_storage() {
  static_assert(sizeof(T) <= 227 * 1024, "a block has 227 KB of shared memory at most");
  return *ptx::static_shared_memory<T>();
}

}  // namespace turnout::tile
