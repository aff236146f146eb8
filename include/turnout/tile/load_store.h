// Moves tiles and vectors between global memory, shared memory and registers.
//
// What lies outside a Global loads as zero and is not stored. Moves to or from registers convert.
// A move into shared memory syncs the warpgroup before and after, so its result is ready for use.
#pragma once

#include "turnout/tile/detail/registers.h"
#include "turnout/tile/detail/window.h"

namespace turnout::tile::warpgroup {

template <class T, int Rows, int Columns, class U, int... Extents>
TURNOUT_DEVICE void load(SharedTile<T, Rows, Columns>& to, const Global<U, Extents...>& from,
                         Index at) {
  sync();
  detail::start_copies(to, from, at);
  ptx::cp_async_wait_all();
  detail::publish();
}

template <class U, int... Extents, class T, int Rows, int Columns>
TURNOUT_DEVICE void store(const Global<U, Extents...>& to, const SharedTile<T, Rows, Columns>& from,
                          Index at) {
  static_assert(same_type<T, detail::Plain<U>>,
                "store: a SharedTile and its Global need the same type");
  const detail::Window<U> window(to, at);
  const bool whole = window.has_all(Rows, Columns) && window.is_aligned(16);
  if (whole) {
    constexpr int piece_columns = 16 / sizeof(T);
    for (int i = thread_index() * piece_columns; i < Rows * Columns;
         i += warpgroup_threads * piece_columns) {
      window.template piece<Quad>(i / Columns, i % Columns) =
          reinterpret_cast<const Quad&>(from(i / Columns, i % Columns));
    }
  } else {
    for (int i = thread_index(); i < Rows * Columns; i += warpgroup_threads) {
      window.write(i / Columns, i % Columns,
                   convert<detail::Plain<U>>(from(i / Columns, i % Columns)));
    }
  }
}

template <class T, int Columns, class U, int... Extents>
TURNOUT_DEVICE void load(RegisterTile<T, Columns>& to, const Global<U, Extents...>& from,
                         Index at) {
  using Pair = detail::Pair<detail::Plain<U>>;
  const detail::Window<U> window(from, at);
  const bool whole = window.has_all(64, Columns) && window.is_aligned(sizeof(Pair));
#pragma unroll
  for (int i = 0; i < Columns / 2; i += 2) {
    const int row = detail::row_of(detail::row_slot(i));
    const int column = detail::column_of(detail::column_slot(i));
    detail::set_pair(to, i,
                     whole ? window.template piece<Pair>(row, column)
                           : Pair{window.read(row, column), window.read(row, column + 1)});
  }
}

template <class U, int... Extents, class T, int Columns>
TURNOUT_DEVICE void store(const Global<U, Extents...>& to, const RegisterTile<T, Columns>& from,
                          Index at) {
  using Stored = detail::Plain<U>;
  using Pair = detail::Pair<Stored>;
  const detail::Window<U> window(to, at);
  // By pairs, a warp would write 16-bit values in halves of 32-byte sectors.
  constexpr bool by_quads = detail::is_half<Stored> && Columns % 32 == 0;
  if (!window.has_all(64, Columns) || !window.is_aligned(by_quads ? sizeof(Quad) : sizeof(Pair))) {
    detail::for_each_pair<Stored>(from, [&](int row, int column, Pair pair) TURNOUT_INLINED {
      window.write(row, column, pair.low);
      window.write(row, column + 1, pair.high);
    });
  } else if constexpr (by_quads) {
    detail::for_each_quad<Stored>(from, [&](int row, int column, Quad quad) TURNOUT_INLINED {
      window.template piece<Quad>(row, column) = quad;
    });
  } else {
    detail::for_each_pair<Stored>(from, [&](int row, int column, Pair pair) TURNOUT_INLINED {
      window.template piece<Pair>(row, column) = pair;
    });
  }
}

template <class T, int Columns, class U, int SharedRows, int SharedColumns>
TURNOUT_DEVICE void load(RegisterTile<T, Columns>& to,
                         const SharedTile<U, SharedRows, SharedColumns>& from) {
  static_assert(SharedRows == 64 && SharedColumns == Columns, "load: the tiles' shapes differ");
#pragma unroll
  for (int i = 0; i < Columns / 2; i += 2) {
    const U& first =
        from(detail::row_of(detail::row_slot(i)), detail::column_of(detail::column_slot(i)));
    detail::set_pair(to, i, reinterpret_cast<const detail::Pair<U>&>(first));
  }
}

template <class U, int SharedRows, int SharedColumns, class T, int Columns>
TURNOUT_DEVICE void store(SharedTile<U, SharedRows, SharedColumns>& to,
                          const RegisterTile<T, Columns>& from) {
  static_assert(SharedRows == 64 && SharedColumns == Columns, "store: the tiles' shapes differ");
  sync();
  detail::for_each_pair<U>(from, [&](int row, int column, detail::Pair<U> pair) TURNOUT_INLINED {
    reinterpret_cast<detail::Pair<U>&>(to(row, column)) = pair;
  });
  detail::publish();
}

// In global memory a vector lies along a row, from `at` on.

template <detail::RegisterVector V, class U, int... Extents>
TURNOUT_DEVICE void load(V& to, const Global<U, Extents...>& from, Index at) {
  const detail::Window<U> window(from, at);
#pragma unroll
  for (int i = 0; i < V::count; ++i) {
    to.value[i] = convert<typename V::Element>(window.read(0, detail::position_of<V>(i)));
  }
}

template <class U, int... Extents, detail::RegisterVector V>
TURNOUT_DEVICE void store(const Global<U, Extents...>& to, const V& from, Index at) {
  const detail::Window<U> window(to, at);
  if (!detail::is_first_holder<V>()) return;
#pragma unroll
  for (int i = 0; i < V::count; ++i) {
    window.write(0, detail::position_of<V>(i), convert<detail::Plain<U>>(from.value[i]));
  }
}

template <detail::RegisterVector V, class U, int Length>
TURNOUT_DEVICE void load(V& to, const SharedVector<U, Length>& from) {
  static_assert(V::length == Length, "load: the vectors' lengths differ");
#pragma unroll
  for (int i = 0; i < V::count; ++i) {
    to.value[i] = convert<typename V::Element>(from[detail::position_of<V>(i)]);
  }
}

template <class U, int Length, detail::RegisterVector V>
TURNOUT_DEVICE void store(SharedVector<U, Length>& to, const V& from) {
  static_assert(V::length == Length, "store: the vectors' lengths differ");
  sync();
  if (detail::is_first_holder<V>()) {
#pragma unroll
    for (int i = 0; i < V::count; ++i) to[detail::position_of<V>(i)] = convert<U>(from.value[i]);
  }
  sync();
}

template <class T, int Length, class U, int... Extents>
TURNOUT_DEVICE void load(SharedVector<T, Length>& to, const Global<U, Extents...>& from, Index at) {
  const detail::Window<U> window(from, at);
  sync();
  for (int i = thread_index(); i < Length; i += warpgroup_threads) {
    to[i] = convert<T>(window.read(0, i));
  }
  sync();
}

template <class U, int... Extents, class T, int Length>
TURNOUT_DEVICE void store(const Global<U, Extents...>& to, const SharedVector<T, Length>& from,
                          Index at) {
  const detail::Window<U> window(to, at);
  for (int i = thread_index(); i < Length; i += warpgroup_threads) {
    window.write(0, i, convert<detail::Plain<U>>(from[i]));
  }
}

}  // namespace turnout::tile::warpgroup
