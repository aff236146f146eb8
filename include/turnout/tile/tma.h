// Loads and stores by the tensor memory accelerator, which needs a descriptor from the host.
#pragma once

#include "turnout/tile/pipeline.h"

namespace turnout::tile {

/// A described tensor, taken as a `const __grid_constant__` parameter. `describe` makes one in C++,
/// and `turnout.tile` from a torch tensor. It describes bytes, in boxes of 64 rows by one slab, so
/// one descriptor serves tiles of any shape and cannot disagree with them.
template <class T>
struct Tma {
  static_assert(detail::is_element<detail::Plain<T>>,
                "a Tma holds float, int32_t, bf16, f16, e4m3 or s8");
  using Element = detail::Plain<T>;
  static constexpr int box_rows = 64;

  __host__ __device__ int batches() const { return extents[0]; }
  __host__ __device__ int depth() const { return extents[1]; }
  __host__ __device__ int rows() const { return extents[2]; }
  __host__ __device__ int columns() const { return extents[3]; }

  TensorMap map;
  int32_t extents[4];
};

namespace detail {

/// True in the same one thread of a warpgroup each time.
TURNOUT_DEVICE bool issues_copies() { return warpgroup::thread_index() == 0; }

/// Calls `copy` with the shared address, the first byte and the first row of each box of a tile.
template <class U, class T, int Rows, int Columns, class Copy>
TURNOUT_DEVICE void for_each_box(const SharedTile<T, Rows, Columns>& tile, Index at, Copy copy) {
  static_assert(same_type<T, Plain<U>>, "TMA: a SharedTile and its Tma need the same type");
  static_assert(Rows % Tma<U>::box_rows == 0, "TMA: a tile's rows are a multiple of 64");
#pragma unroll
  for (int slab = 0; slab < SharedTile<T, Rows, Columns>::slabs; ++slab) {
#pragma unroll
    for (int row = 0; row < Rows; row += Tma<U>::box_rows) {
      copy(tile.slab(slab).address + row * slab_bytes,
           at.column * static_cast<int>(sizeof(T)) + slab * slab_bytes, at.row + row);
    }
  }
}

}  // namespace detail

namespace warpgroup {

/// Starts to fill a tile of the acquired stage. `at.column` is a multiple of 16 bytes.
template <class T, int Rows, int Columns, class U, class Stage, int Stages>
TURNOUT_DEVICE void load_async(SharedTile<T, Rows, Columns>& to, const Tma<U>& from, Index at,
                               Producer<Stage, Stages>& producer) {
  if (!detail::issues_copies()) return;
  ptx::expect_copied_bytes(producer.barrier(), sizeof(to));
  detail::for_each_box<U>(to, at, [&](SharedAddress box, int byte, int row) TURNOUT_INLINED {
    ptx::tma_load_4d(box, &from.map, byte, row, at.depth, at.batch, producer.barrier());
  });
}

/// Starts to store a tile that `store` or a load has filled. `at.column` is a multiple of 16 bytes,
/// and no coordinate is negative. Call `wait_for_stores` before the tile changes or the block ends.
template <class U, class T, int Rows, int Columns>
TURNOUT_DEVICE void store_async(const Tma<U>& to, const SharedTile<T, Rows, Columns>& from,
                                Index at) {
  static_assert(same_type<U, detail::Plain<U>>, "store_async: the Tma is const");
  if (!detail::issues_copies()) return;
  detail::for_each_box<U>(from, at, [&](SharedAddress box, int byte, int row) TURNOUT_INLINED {
    ptx::tma_store_4d(&to.map, byte, row, at.depth, at.batch, box);
  });
}

/// Returns once this warpgroup's stores have read their tiles. Later kernels see what they write.
TURNOUT_DEVICE void wait_for_stores() {
  if (detail::issues_copies()) ptx::tma_store_wait();
  sync();
}

}  // namespace warpgroup
}  // namespace turnout::tile
