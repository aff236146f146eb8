// The operands and accumulators of tensor-core instructions, for kernels that issue them one by
// one.
#pragma once

#include "turnout/tile/ptx/barrier.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

template <class T, int Columns>
struct RegisterTile;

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
}  // namespace turnout::tile
