// A tensor as seen from the corner of a tile, and the copy of a tile with no descriptor.
#pragma once

#include "turnout/tile/convert.h"
#include "turnout/tile/global.h"
#include "turnout/tile/group.h"
#include "turnout/tile/ptx/copy.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::tile::detail {

/// Rows and columns count from the corner, which may lie outside the tensor.
template <class T>
class Window {
 public:
  template <int... Extents>
  TURNOUT_DEVICE Window(const Global<T, Extents...>& tensor, Index at)
      : corner_(&tensor[at]),
        stride_(tensor.row_stride()),
        row_(at.row),
        column_(at.column),
        rows_(below(at.batch, tensor.batches()) && below(at.depth, tensor.depth()) ? tensor.rows()
                                                                                   : 0),
        columns_(tensor.columns()) {}

  TURNOUT_DEVICE int64_t stride() const { return stride_; }
  TURNOUT_DEVICE T* pointer(int row, int column) const { return corner_ + row * stride_ + column; }

  /// Several elements as one access. They exist and are aligned.
  template <class Piece>
  TURNOUT_DEVICE Piece& piece(int row, int column) const {
    return *reinterpret_cast<Piece*>(const_cast<Plain<T>*>(pointer(row, column)));
  }

  TURNOUT_DEVICE bool has(int row, int column) const {
    return below(row_ + row, rows_) && below(column_ + column, columns_);
  }

  TURNOUT_DEVICE bool has_all(int rows, int columns) const {
    return has(0, 0) && has(rows - 1, columns - 1);
  }

  /// How many elements the tensor has from this one to the end of its row.
  TURNOUT_DEVICE int rest_of_row(int row, int column) const {
    return has(row, column) ? columns_ - column_ - column : 0;
  }

  /// Whether each row divides into aligned pieces of `bytes`, none of which starts left of the
  /// tensor and ends within it.
  TURNOUT_DEVICE bool is_aligned(unsigned bytes) const {
    const uint64_t steps = static_cast<uint64_t>(stride_ | min(column_, 0)) * sizeof(T);
    return (reinterpret_cast<uint64_t>(corner_) | steps) % bytes == 0;
  }

  TURNOUT_DEVICE Plain<T> read(int row, int column) const {
    return has(row, column) ? *pointer(row, column) : Plain<T>{};
  }

  TURNOUT_DEVICE void write(int row, int column, Plain<T> value) const {
    static_assert(same_type<T, Plain<T>>, "store: the Global is const");
    if constexpr (same_type<T, Plain<T>>) {
      if (has(row, column)) *pointer(row, column) = value;
    }
  }

 private:
  static TURNOUT_DEVICE bool below(unsigned index, unsigned extent) { return index < extent; }

  T* corner_;
  int64_t stride_;
  int row_;
  int column_;
  unsigned rows_;
  unsigned columns_;
};

/// A warpgroup. Starts the `cp_async` that fill `to`: eight threads take 128 bytes of a row, and so
/// one pass takes 16 rows. Rows that are not aligned to 16 bytes are copied at once, by element.
template <class T, int Rows, int Columns, class U, int... Extents>
TURNOUT_DEVICE void start_copies(SharedTile<T, Rows, Columns>& to,
                                 const Global<U, Extents...>& tensor, Index at) {
  static_assert(same_type<T, Plain<U>>, "load: a SharedTile and its Global need the same type");
  using Tile = SharedTile<T, Rows, Columns>;
  constexpr int piece_columns = 16 / sizeof(T);
  constexpr int pass_rows = warpgroup_threads / 8;
  const Window<U> from(tensor, at);
  const int thread = warpgroup::thread_index();
  const int first_row = thread / 8;
  const int first_column = thread % 8 * piece_columns;
  const int offset = SwizzledTile<T>::offset(first_row, thread % 8 * 16);

  if (!from.is_aligned(16)) {
#pragma unroll 1
    for (int i = thread; i < Rows * Columns; i += warpgroup_threads) {
      to(i / Columns, i % Columns) = convert<T>(from.read(i / Columns, i % Columns));
    }
  } else if (from.has_all(Rows, Columns)) {
    const U* source = from.pointer(first_row, first_column);
#pragma unroll
    for (int row = 0; row < Rows; row += pass_rows, source += pass_rows * from.stride()) {
      if (Rows % pass_rows != 0 && first_row + row >= Rows) break;
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
        ptx::cp_async_16(to.slab(slab).address + offset + row * slab_bytes,
                         source + slab * Tile::slab_columns, 16);
      }
    }
  } else {
#pragma unroll 1
    for (int row = first_row; row < Rows; row += pass_rows) {
#pragma unroll
      for (int slab = 0; slab < Tile::slabs; ++slab) {
        const int column = first_column + slab * Tile::slab_columns;
        const int present = min(from.rest_of_row(row, column), piece_columns);
        // A copy of no bytes reads nothing, so its source may lie outside the tensor.
        ptx::cp_async_16(to.slab(slab).address + offset + (row - first_row) * slab_bytes,
                         from.pointer(row, column), present * sizeof(T));
      }
    }
  }
}

/// A warpgroup. Shows what it wrote to shared memory to all its threads, to wgmma and to TMA.
TURNOUT_DEVICE void publish() {
  ptx::fence_proxy_async();
  warpgroup::sync();
}

}  // namespace turnout::tile::detail
