// Loads the register operand of a wgmma from shared memory.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// A whole warp. Loads four matrices of 8 rows by 16 bytes. Lane 8m + r gives the aligned address
/// of row r of matrix m, and lane 4g + t gets bytes 4t to 4t + 3 of its row g in `word[m]`.
TURNOUT_DEVICE Quad load_matrices(SharedAddress from) {
  Quad matrices;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.word[0]), "=r"(matrices.word[1]), "=r"(matrices.word[2]),
                 "=r"(matrices.word[3])
               : "r"(from)
               : "memory");
  return matrices;
}

}  // namespace turnout::tile::ptx
