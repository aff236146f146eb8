// Tiles and vectors spread over the registers of a warpgroup.
#pragma once

#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

template <class T, int Columns>
struct RegisterTile;

// The operands and accumulators of tensor-core instructions, for kernels that issue them singly.
namespace detail {

inline constexpr int step_bytes = 32;  ///< What one wgmma takes of a row.
inline constexpr int slab_steps = slab_bytes / step_bytes;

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

/// `across` is the distance in bytes between neighbouring 16-byte pieces of a row, and `down` the
/// distance between groups of eight rows. `units` is the address in units of 16 bytes.
TURNOUT_DEVICE uint64_t descriptor_bits(uint32_t units, uint32_t across, uint32_t down,
                                        bool swizzled) {
  const uint32_t low = units + (across >> 4 << 16);
  const uint32_t high = (down >> 4) | (swizzled ? 1U << 30 : 0U);
  return uint64_t{high} << 32 | low;
}

/// Rows of 128 bytes, with the 16-byte pieces of row r permuted by r % 8, as TMA copies write
/// them. Starts on a multiple of 1,024 bytes.
template <class T>
struct SwizzledTile {
  SharedAddress address;

  __host__ __device__ static constexpr int offset(int row, int byte) {
    return row * slab_bytes + (byte ^ (row % 8 * 16));
  }

  TURNOUT_DEVICE Descriptor<T> step(int index) const {
    return {descriptor_bits((address >> 4) + index * (step_bytes >> 4), 16, 8 * slab_bytes, true)};
  }
};

template <class Sum, int Columns>
using Accumulator = RegisterTile<Sum, Columns>;

template <class Sum, int Columns>
TURNOUT_DEVICE void zero(Accumulator<Sum, Columns>& tile) {
#pragma unroll
  for (Sum& value : tile.value) value = 0;
}

/// Keeps uses of the first `Width` columns on their side of the nearest fence or wait.
template <int Width, class Sum, int Columns>
TURNOUT_DEVICE void pin(Accumulator<Sum, Columns>& tile) {
#pragma unroll
  for (int i = 0; i < Width / 2; ++i) ptx::pin(tile.value[i]);
}

template <class T>
TURNOUT_DEVICE void pin(Fragment<T>& fragment) {
#pragma unroll
  for (uint32_t& word : fragment.registers.word) ptx::pin(word);
}

}  // namespace detail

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
