// Tiles and vectors spread over the registers of a warpgroup.
#pragma once

#include "turnout/tile/detail/operands.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

/// 64 rows by `Columns`, in the layout of wgmma's accumulator (see ptx/wgmma.h). `= {}` makes it
/// zero.
template <class T, int Columns>
struct RegisterTile {
  static_assert(detail::is_sum<T>, "a RegisterTile holds float, int32_t, bf16 or f16");
  static_assert(Columns > 0 && Columns % 8 == 0, "a RegisterTile's columns are a multiple of 8");
  using Element = T;
  static constexpr int rows = 64;
  static constexpr int columns = Columns;
  static constexpr int count = Columns / 2;

  T value[count];
};

/// A thread holds the same places of a 16-bit tile, packed as wgmma takes its first operand.
template <class T, int Columns>
requires detail::is_half<T>
struct RegisterTile<T, Columns> {
  static_assert(Columns > 0 && Columns % 16 == 0,
                "a 16-bit RegisterTile's columns are a multiple of 16");
  using Element = T;
  static constexpr int rows = 64;
  static constexpr int columns = Columns;
  static constexpr int count = Columns / 2;

  detail::Fragment<T> step[Columns / 16];
};

/// One value for each of a RegisterTile's 64 rows.
template <class T>
struct PerRow {
  static_assert(detail::is_sum<T>, "a PerRow holds float or int32_t");
  using Element = T;
  static constexpr int length = 64;
  static constexpr int count = 2;

  T value[count];
};

/// One value for each of a RegisterTile's columns.
template <class T, int Columns>
struct PerColumn {
  static_assert(detail::is_sum<T>, "a PerColumn holds float or int32_t");
  static_assert(Columns > 0 && Columns % 8 == 0, "a PerColumn's length is a multiple of 8");
  using Element = T;
  static constexpr int length = Columns;
  static constexpr int count = Columns / 4;

  T value[count];
};

}  // namespace turnout::tile
