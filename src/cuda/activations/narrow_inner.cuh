// Inner rows in float16. They are stored 64 times as large, which keeps small values clear of the
// subnormal ones. A row with a value that then overflows gets a power-of-two scale of its own.
#pragma once

#include "cuda/activations/piece.cuh"

namespace turnout::cuda {

inline constexpr float inner_gain = 64.0F;
inline constexpr float least_overflow = 65520.0F / inner_gain;

/// The up GEMM leaves this in the scale of a row that has overflowed. Elsewhere it only costs time.
inline constexpr uint32_t overflow_mark = 0xFFB5F10E;

TURNOUT_DEVICE float inner_scale(uint32_t magnitude) {
  return magnitude < __float_as_uint(least_overflow) ? 1 / inner_gain
                                                     : scale_for(magnitude, DType::float16);
}

/// What float16 has kept of a piece, or its `whole` values where they have overflowed.
TURNOUT_DEVICE Piece kept_values(const tile::Quad& stored, const Piece& whole) {
  Piece piece = widen_piece<tile::f16>(stored);
#pragma unroll
  for (int i = 0; i < piece_columns; ++i) {
    float& value = piece.value[i];
    value = fabsf(value) == INFINITY ? whole.value[i] : value * (1 / inner_gain);
  }
  return piece;
}

}  // namespace turnout::cuda
