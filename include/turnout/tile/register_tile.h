// Tiles and vectors spread over the registers of a warpgroup, and the steps of their products.
#pragma once

#include "turnout/tile/ptx/wgmma.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

/// 64 rows by 32 bytes of T: the first operand of one wgmma. See ptx/wgmma.h for the layout.
template <class T>
struct Fragment {
  Quad registers;
};

/// 32 bytes of K of a tile of T in shared memory, as wgmma names it.
template <class T>
struct Descriptor {
  uint64_t bits;
};

/// 64 rows by `Columns`, in the layout of wgmma's sums (see ptx/wgmma.h). `= {}` makes it zero.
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

  Fragment<T> step[Columns / 16];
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

template <class Sum, int Columns>
using SumTile = RegisterTile<Sum, Columns>;

template <class Sum, int Columns>
TURNOUT_DEVICE void zero(SumTile<Sum, Columns>& tile) {
#pragma unroll
  for (Sum& value : tile.value) value = 0;
}

/// Keeps uses of the first `Width` columns on their side of the nearest fence or wait.
template <int Width, class Sum, int Columns>
TURNOUT_DEVICE void pin(SumTile<Sum, Columns>& tile) {
#pragma unroll
  for (int i = 0; i < Width / 2; ++i) ptx::pin(tile.value[i]);
}

template <class T>
TURNOUT_DEVICE void pin(Fragment<T>& fragment) {
#pragma unroll
  for (uint32_t& word : fragment.registers.word) ptx::pin(word);
}

namespace warpgroup {

/// Starts sums[:, :Width] = a * b^T, plus the old sums if `accumulate`.
template <int Width, class T, int Columns>
TURNOUT_DEVICE void multiply(SumTile<typename T::Sum, Columns>& sums, Descriptor<T> a,
                             Descriptor<T> b, bool accumulate = true) {
  static_assert(Width <= Columns, "the product is wider than the tile of sums");
  ptx::Wgmma<Width>::template run<T>(sums.value, a.bits, b.bits, accumulate);
}

template <int Width, class T, int Columns>
TURNOUT_DEVICE void multiply(SumTile<typename T::Sum, Columns>& sums, const Fragment<T>& a,
                             Descriptor<T> b, bool accumulate = true) {
  static_assert(Width <= Columns, "the product is wider than the tile of sums");
  ptx::Wgmma<Width>::template run<T>(sums.value, a.registers, b.bits, accumulate);
}

}  // namespace warpgroup
}  // namespace turnout::tile
