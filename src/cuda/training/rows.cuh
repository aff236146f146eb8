// Pieces of padded 16-bit rows.
#pragma once

#include "cuda/activations/piece.cuh"
#include "cuda/common/matrix.h"

namespace turnout::cuda {

TURNOUT_DEVICE uint16_t* row_at(const Matrix& matrix, int64_t row) {
  return static_cast<uint16_t*>(matrix.data) + row * matrix.row_stride;
}

TURNOUT_DEVICE tile::Quad& piece_at(uint16_t* row, int column) {
  return *reinterpret_cast<tile::Quad*>(row + column);
}

/// Zeros for a null row, and past its end.
TURNOUT_DEVICE tile::Quad load_piece(uint16_t* row, int column, int columns) {
  return row != nullptr && column < columns ? piece_at(row, column) : tile::Quad{};
}

/// Clears the padding in a row's last piece, which may hold a NaN.
TURNOUT_DEVICE void clear_padding(tile::Quad& piece, int column, int columns) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int left = columns - column - 2 * i;
    piece.word[i] &= left > 1 ? ~0U : (left == 1 ? 0xFFFFU : 0U);
  }
}

}  // namespace turnout::cuda
