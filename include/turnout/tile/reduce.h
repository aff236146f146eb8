// Reductions of a tile's rows and columns. The order is fixed, so results repeat bit for bit.
#pragma once

#include "turnout/tile/detail/registers.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::tile {

struct Add {
  template <class T>
  TURNOUT_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

/// NaN if either operand is, as is Min.
struct Max {
  TURNOUT_DEVICE float operator()(float a, float b) const { return ptx::max_nan(a, b); }
  TURNOUT_DEVICE int32_t operator()(int32_t a, int32_t b) const { return max(a, b); }
};

struct Min {
  TURNOUT_DEVICE float operator()(float a, float b) const { return ptx::min_nan(a, b); }
  TURNOUT_DEVICE int32_t operator()(int32_t a, int32_t b) const { return min(a, b); }
};

/// Where the four warps of one warpgroup meet in `reduce_columns`.
template <class T, int Columns>
struct ColumnScratch {
  SharedVector<T, Columns> of_warp[4];
};

namespace detail {

/// Combines the lanes whose numbers differ only in the bits from `First` up to, not with, `End`.
template <int First, int End, class T, class Combine>
TURNOUT_DEVICE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int bit = First; bit < End; bit *= 2) {
    value = combine(value, ptx::shuffle(value, static_cast<int>(threadIdx.x) ^ bit));
  }
  return value;
}

}  // namespace detail

namespace warpgroup {

/// Combines the elements of each row. `combine` is commutative and associative.
template <class T, class Combine, class U, int Columns>
TURNOUT_DEVICE void reduce_rows(PerRow<T>& to, Combine combine,
                                const RegisterTile<U, Columns>& from) {
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) {
    T& total = to.value[detail::row_slot(i)];
    const T value = convert<T>(detail::value_at(from, i));
    total = detail::column_slot(i) == 0 ? value : combine(total, value);
  }
#pragma unroll
  for (T& total : to.value) total = detail::across_lanes<1, 4>(total, combine);
}

/// Combines the elements of each column, which lie in four warps.
template <class T, int Length, class Combine, class U, int Columns, class Scratch>
TURNOUT_DEVICE void reduce_columns(PerColumn<T, Length>& to, Combine combine,
                                   const RegisterTile<U, Columns>& from, Scratch& scratch) {
  static_assert(Length == Columns, "reduce_columns: the PerColumn needs the tile's columns");
  static_assert(same_type<Scratch, ColumnScratch<T, Length>>,
                "reduce_columns: the ColumnScratch needs the PerColumn's type and length");
  sync();
#pragma unroll
  for (int i = 0; i < Columns / 2; ++i) {
    if (detail::row_slot(i) != 0) continue;
    const T own =
        combine(convert<T>(detail::value_at(from, i)), convert<T>(detail::value_at(from, i + 2)));
    const T total = detail::across_lanes<4, warp_threads>(own, combine);
    if (threadIdx.x % warp_threads < 4) {
      const int column = detail::column_of(detail::column_slot(i));
      scratch.of_warp[thread_index() / warp_threads][column] = total;
    }
  }
  sync();
#pragma unroll
  for (int slot = 0; slot < Length / 4; ++slot) {
    const int column = detail::column_of(slot);
    to.value[slot] = combine(combine(scratch.of_warp[0][column], scratch.of_warp[1][column]),
                             combine(scratch.of_warp[2][column], scratch.of_warp[3][column]));
  }
}

}  // namespace warpgroup
}  // namespace turnout::tile
