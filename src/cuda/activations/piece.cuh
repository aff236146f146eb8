// Eight consecutive values of a row: 16 bytes in a 16-bit type.
#pragma once

#include "turnout/tile/ptx/arithmetic.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

inline constexpr int piece_columns = 8;

struct Piece {
  float value[piece_columns];
};

template <class T>
TURNOUT_DEVICE Piece widen_piece(const tile::Quad& pairs) {
  Piece piece;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const tile::FloatPair pair = ptx::widen_pair<T>(pairs.word[i]);
    piece.value[2 * i] = pair.low;
    piece.value[2 * i + 1] = pair.high;
  }
  return piece;
}

TURNOUT_DEVICE Piece float_piece(const tile::Quad& first, const tile::Quad& second) {
  Piece piece;
#pragma unroll
  for (int i = 0; i < piece_columns; ++i) {
    piece.value[i] = __uint_as_float(i < 4 ? first.word[i % 4] : second.word[i % 4]);
  }
  return piece;
}

template <class T>
TURNOUT_DEVICE tile::Quad narrow_piece(const Piece& piece) {
  tile::Quad pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs.word[i] = ptx::narrow_pair<T>(piece.value[2 * i], piece.value[2 * i + 1]);
  }
  return pairs;
}

}  // namespace turnout::cuda
