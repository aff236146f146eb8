// Tiles spread over the registers of a warpgroup, and the products that fill them.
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

/// 64 rows by `Columns` sums. See ptx/wgmma.h for the layout.
template <class Sum, int Columns>
struct SumTile {
  static constexpr int count = Columns / 2;
  Sum value[count];
};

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
