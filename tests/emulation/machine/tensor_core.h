// The arithmetic of one warp's share of a wgmma.
#pragma once

#include <cstdint>
#include <cstring>

#include "turnout/tile/ptx/wgmma.h"

namespace turnout::emulation {

inline constexpr int warp_rows = 16;
inline constexpr int max_width = 256;

/// One row of an operand: 32 bytes of K.
struct alignas(32) OperandRow {
  uint8_t bytes[32];
};

/// One column of sums, as the bits of floats or, for s8, of integers.
struct alignas(64) SumColumn {
  uint32_t row[warp_rows];
};

/// Puts one lane's registers of a first operand into the warp's rows.
inline void place_fragment(OperandRow* rows, int lane, const tile::Quad& quad) {
  for (int word = 0; word < 4; ++word) {
    OperandRow& row = rows[lane / 4 + word % 2 * 8];
    std::memcpy(row.bytes + word / 2 * 16 + lane % 4 * 4, &quad.word[word], 4);
  }
}

/// sums[n].row[m] += a[m] . b[n], for each n below `width`.
void multiply_add(SumColumn* sums, const OperandRow* a, const OperandRow* b, int width,
                  Element element);

}  // namespace turnout::emulation
