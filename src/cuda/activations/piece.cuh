// A piece is eight consecutive values of a row: 16 bytes in a 16-bit type. These functions convert
// one, and quantize it with the arithmetic of core/activation_scale.h.
#pragma once

#include "core/activation_scale.h"
#include "core/numbers.h"
#include "cuda/common/device.cuh"

namespace turnout::cuda {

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

/// The largest magnitude, as bits. Compared as integers, those put a NaN above all else.
TURNOUT_DEVICE uint32_t magnitude_of(const Piece& piece) {
  float magnitude = 0.0F;
#pragma unroll
  for (const float value : piece.value) magnitude = ptx::max_nan(magnitude, fabsf(value));
  return __float_as_uint(magnitude) & 0x7FFFFFFF;
}

/// A whole warp, whose lanes hold consecutive pieces: sixteen to a block of `fp8_block_size`.
TURNOUT_DEVICE uint32_t block_magnitude(const Piece& piece, int lane) {
  uint32_t magnitude = magnitude_of(piece);
#pragma unroll
  for (int bit = 1; bit < fp8_block_size / piece_columns; bit *= 2) {
    magnitude = max(magnitude, ptx::shuffle(magnitude, lane ^ bit));
  }
  return magnitude;
}

/// A whole warp, as above, for int8_group.
TURNOUT_DEVICE float group_scale(const Piece& piece, int lane) {
  // With the sign as the lowest bit, one maximum finds both the magnitude and its sign.
  uint32_t key = 0;
#pragma unroll
  for (const float value : piece.value)
    key = max(key, __float_as_uint(value) << 1 | __float_as_uint(value) >> 31);
#pragma unroll
  for (int bit = 1; bit < int8_group_size / piece_columns; bit *= 2)
    key = max(key, ptx::shuffle(key, lane ^ bit));
  if (key >= float_infinity_bits << 1) return std::numeric_limits<float>::quiet_NaN();
  return fmaxf(__uint_as_float(key >> 1), smallest_magnitude) * (key % 2 == 0 ? -0x1p-7F : 0x1p-7F);
}

TURNOUT_DEVICE float scale_for(uint32_t magnitude, DType type) {
  if (type == DType::float16) {  // Brings the largest value to between 2^14 and 2^15.
    return __uint_as_float((min(max(magnitude >> 23, 32U), 254U) - 14) << 23);
  }
  return dynamic_scale(__uint_as_float(magnitude),
                       type == DType::int8 ? Compute::int8 : Compute::fp8);
}

/// int8 has no code for a NaN, so the row's scale carries it.
TURNOUT_DEVICE float static_scale_for(uint32_t magnitude, float given) {
  return magnitude > float_infinity_bits ? __uint_as_float(magnitude) : given;
}

TURNOUT_DEVICE Piece scaled(Piece piece, float factor) {
#pragma unroll
  for (float& value : piece.value) value *= factor;
  return piece;
}

/// Eight codes of `type`, int8 or E4M3. Only int8 in groups has the code -128.
TURNOUT_DEVICE uint64_t byte_codes(const Piece& piece, DType type, bool in_groups) {
  const float lowest = in_groups ? -128.0F : -largest_code(Compute::int8);
  uint64_t codes = 0;
  if (type == DType::int8 || !ptx::has_fp8()) {
#pragma unroll
    for (int i = 0; i < piece_columns; ++i) {
      const int code = ptx::narrow_s8(ptx::max_nan(piece.value[i], lowest));
      codes |= uint64_t{static_cast<uint8_t>(code)} << 8 * i;
    }
  } else {
#pragma unroll
    for (int i = 0; i < piece_columns; i += 2) {
      codes |= uint64_t{ptx::narrow_e4m3_pair(piece.value[i], piece.value[i + 1])} << 8 * i;
    }
  }
  return codes;
}

}  // namespace turnout::cuda
