// Elementwise functions of tiles and vectors in registers.
#pragma once

#include "turnout/tile/detail/registers.h"

namespace turnout::tile {

/// Sources for `map` that give each element its row or column within the tile.
struct RowIndex {};
struct ColumnIndex {};

namespace detail {

/// What `source` gives value i of a thread's share of a `To`.
template <class To, class Source>
TURNOUT_DEVICE auto operand_at(const Source& source, int i) {
  constexpr bool tile = is_register_tile<To>;
  if constexpr (is_register_tile<Source>) {
    static_assert(tile && Source::count == To::count, "map: a tile needs a result of its shape");
    return value_at(source, i);
  } else if constexpr (is_per_row<Source> || same_type<Source, RowIndex>) {
    static_assert(!is_per_column<To>, "map: a PerColumn cannot be made of rows");
    const int slot = tile ? row_slot(i) : i;
    if constexpr (is_per_row<Source>) {
      return source.value[slot];
    } else {
      return row_of(slot);
    }
  } else if constexpr (is_per_column<Source> || same_type<Source, ColumnIndex>) {
    static_assert(!is_per_row<To>, "map: a PerRow cannot be made of columns");
    const int slot = tile ? column_slot(i) : i;
    if constexpr (is_per_column<Source>) {
      static_assert(is_per_row<To> || Source::count * (tile ? 2 : 1) == To::count,
                    "map: a PerColumn needs a result of as many columns");
      return source.value[slot];
    } else {
      return column_of(slot);
    }
  } else {
    static_assert(
        !requires { typename Source::Element; }, "map: a source is in registers; load it first");
    return source;
  }
}

}  // namespace detail

namespace warpgroup {

/// to = function(sources...), element by element. `to` may be a source. Vectors are repeated across
/// a tile, and anything else is passed as it is. 16-bit values arrive as floats, and the result
/// converts as `convert` says.
template <class To, class Function, class... Sources>
TURNOUT_DEVICE void map(To& to, Function function, const Sources&... sources) {
  static_assert(detail::is_register_tile<To> || detail::RegisterVector<To>,
                "map: the result is a RegisterTile, a PerRow or a PerColumn");
  using Result = decltype(function(detail::operand_at<To>(sources, 0)...));
  static_assert(detail::is_element<Result>, "map: the function returns a float or an int32_t");
#pragma unroll
  for (int i = 0; i < To::count; i += 2) {
    detail::set_pair(to, i,
                     detail::Pair<Result>{function(detail::operand_at<To>(sources, i)...),
                                          function(detail::operand_at<To>(sources, i + 1)...)});
  }
}

/// to = from, for anything that `map` takes as a source.
template <class To, class Source>
TURNOUT_DEVICE void copy(To& to, const Source& from) {
  using Value = decltype(detail::operand_at<To>(from, 0));
  map(
      to, [](Value value) TURNOUT_INLINED { return value; }, from);
}

}  // namespace warpgroup
}  // namespace turnout::tile
