// Conversions between FP32 and the narrow number formats, with the same bits on host and device.
// Narrowing rounds to nearest even. Every function is branch-free, so loops over them vectorize.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "turnout/tensor.h"

namespace turnout {

TURNOUT_HOST_DEVICE uint32_t float_to_bits(float value) {
  return __builtin_bit_cast(uint32_t, value);
}

TURNOUT_HOST_DEVICE float bits_to_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }

inline constexpr uint32_t float_magnitude_mask = 0x7FFFFFFF;
inline constexpr uint32_t float_infinity_bits = 0x7F800000;
inline constexpr uint32_t float_nan_bits = 0x7FC00000;

/// The FP32 bits of a finite, unsigned code with `Mantissa` mantissa bits and exponent bias `Bias`.
template <uint32_t Mantissa, uint32_t Bias>
TURNOUT_HOST_DEVICE uint32_t widen_magnitude(uint32_t code) {
  const float subnormal_step = bits_to_float((128 - Bias - Mantissa) << 23);
  const uint32_t subnormal =
      float_to_bits(static_cast<float>(static_cast<int32_t>(code)) * subnormal_step);
  const uint32_t normal = (code << (23 - Mantissa)) + ((127 - Bias) << 23);
  return code < (1U << Mantissa) ? subnormal : normal;
}

/// The code nearest to the unsigned FP32 `bits`, as if the exponent had no upper limit.
template <uint32_t Mantissa, uint32_t Bias>
TURNOUT_HOST_DEVICE uint32_t narrow_magnitude(uint32_t bits) {
  constexpr uint32_t dropped = 23 - Mantissa;
  // The last place of this power of two is the subnormal step, so adding it does the rounding.
  constexpr uint32_t aligner = (128 - Bias + dropped) << 23;
  const uint32_t subnormal = float_to_bits(bits_to_float(bits) + bits_to_float(aligner)) - aligner;
  const uint32_t below_half = (1U << (dropped - 1)) - 1;
  const uint32_t odd = (bits >> dropped) & 1;
  const uint32_t normal = (bits - ((127 - Bias) << 23) + below_half + odd) >> dropped;
  return bits < ((128 - Bias) << 23) ? subnormal : normal;
}

TURNOUT_HOST_DEVICE float bf16_to_float(uint16_t code) {
  return bits_to_float(uint32_t{code} << 16);
}

TURNOUT_HOST_DEVICE uint16_t float_to_bf16(float value) {
  const uint32_t bits = float_to_bits(value);
  const bool is_nan = (bits & float_magnitude_mask) > float_infinity_bits;
  const uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  return static_cast<uint16_t>((is_nan ? float_nan_bits : rounded) >> 16);
}

TURNOUT_HOST_DEVICE float fp16_to_float(uint16_t code) {
  const uint32_t magnitude = code & 0x7FFFU;
  const uint32_t finite = widen_magnitude<10, 15>(magnitude);
  const uint32_t bits = magnitude >= 0x7C00 ? (magnitude << 13) | float_infinity_bits : finite;
  return bits_to_float(bits | ((code & 0x8000U) << 16));
}

/// Overflows to infinity.
TURNOUT_HOST_DEVICE uint16_t float_to_fp16(float value) {
  const uint32_t bits = float_to_bits(value);
  const uint32_t magnitude = bits & float_magnitude_mask;
  const uint32_t nearest = narrow_magnitude<10, 15>(magnitude);
  const uint32_t clamped = nearest < 0x7C00 ? nearest : 0x7C00;
  const uint32_t code = magnitude > float_infinity_bits ? 0x7E00 : clamped;
  return static_cast<uint16_t>(code | ((bits >> 16) & 0x8000));
}

/// The `fn` variant: no infinity, and NaN at 0x7F and 0xFF.
TURNOUT_HOST_DEVICE float e4m3_to_float(uint8_t code) {
  const uint32_t magnitude = code & 0x7FU;
  const uint32_t finite = widen_magnitude<3, 7>(magnitude);
  return bits_to_float((magnitude == 0x7F ? float_nan_bits : finite) | ((code & 0x80U) << 24));
}

/// Saturates to +-448, infinities included. NaN stays NaN.
TURNOUT_HOST_DEVICE uint8_t float_to_e4m3(float value) {
  const uint32_t bits = float_to_bits(value);
  const uint32_t magnitude = bits & float_magnitude_mask;
  const uint32_t nearest = narrow_magnitude<3, 7>(magnitude);
  const uint32_t clamped = nearest < 0x7E ? nearest : 0x7E;
  const uint32_t code = magnitude > float_infinity_bits ? 0x7F : clamped;
  return static_cast<uint8_t>(code | ((bits >> 24) & 0x80));
}

/// Saturates to +-6. The format has no NaN: one becomes +-6 too.
TURNOUT_HOST_DEVICE uint8_t float_to_e2m1(float value) {
  const uint32_t bits = float_to_bits(value);
  const uint32_t nearest = narrow_magnitude<1, 1>(bits & float_magnitude_mask);
  return static_cast<uint8_t>((nearest < 7 ? nearest : 7) | ((bits >> 28) & 8));
}

/// 2^(code - 127), or NaN for 255.
TURNOUT_HOST_DEVICE float e8m0_to_float(uint8_t code) {
  const uint32_t finite = code == 0 ? 1U << 22 : uint32_t{code} << 23;
  return bits_to_float(code == 255 ? float_nan_bits : finite);
}

/// Element `index` of an array of float32, bfloat16 or float16.
TURNOUT_HOST_DEVICE float load_float(const void* data, DType type, int64_t index) {
  if (type == DType::float32) return static_cast<const float*>(data)[index];
  const uint16_t code = static_cast<const uint16_t*>(data)[index];
  return type == DType::bfloat16 ? bf16_to_float(code) : fp16_to_float(code);
}

TURNOUT_HOST_DEVICE void store_float(void* data, DType type, int64_t index, float value) {
  if (type == DType::float32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] =
        type == DType::bfloat16 ? float_to_bf16(value) : float_to_fp16(value);
  }
}

}  // namespace turnout
