// Hopper's wgmma, on typed operands.
#pragma once

#include "turnout/tile/ptx/wgmma.h"
#include "turnout/tile/register_tile.h"

namespace turnout::tile::detail {

/// A whole warpgroup. Starts sums[:, :Width] = a * b^T, plus the old sums if `accumulate`.
template <int Width, class T, int Columns>
TURNOUT_DEVICE void wgmma(Accumulator<typename T::Sum, Columns>& sums, Descriptor<T> a,
                          Descriptor<T> b, bool accumulate = true) {
  static_assert(Width <= Columns, "the wgmma is wider than its accumulator");
  ptx::Wgmma<Width>::template run<T>(sums.value, a.bits, b.bits, accumulate);
}

template <int Width, class T, int Columns>
TURNOUT_DEVICE void wgmma(Accumulator<typename T::Sum, Columns>& sums, const Fragment<T>& a,
                          Descriptor<T> b, bool accumulate = true) {
  static_assert(Width <= Columns, "the wgmma is wider than its accumulator");
  ptx::Wgmma<Width>::template run<T>(sums.value, a.registers, b.bits, accumulate);
}

}  // namespace turnout::tile::detail
