// Arithmetic on packed registers, conversions and approximations. One thread makes each call.
// A pair is two 16-bit values of type T, the first in the low half. Rounding is to nearest even.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// Result byte i is byte (selector nibble i) & 7 of {high, low}; if the nibble's top bit is set,
/// it is that byte's sign in all eight bits.
TURNOUT_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

/// (value & mask) | bits. Written out, two constants would cost two instructions.
TURNOUT_DEVICE uint32_t and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

/// A pair that holds half `Half` of `pair` twice. The compiler folds it into the next operation.
template <int Half>
TURNOUT_DEVICE uint32_t repeat_half(uint32_t pair) {
  uint32_t result;
  if constexpr (Half == 0) {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(result) : "r"(pair));
  } else {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(result) : "r"(pair));
  }
  return result;
}

/// Subnormal operands and results are kept, here and in the two below.
template <class T>
TURNOUT_DEVICE uint32_t subtract_pair(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (same_type<T, bf16>) {
#if __CUDA_ARCH__ >= 900
    asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
#else  // b * -1 + a
    asm("fma.rn.bf16x2 %0, %2, %3, %1;" : "=r"(result) : "r"(a), "r"(b), "r"(0xBF80BF80));
#endif
  } else {
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

template <class T>
TURNOUT_DEVICE uint32_t multiply_pair(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (same_type<T, bf16>) {
#if __CUDA_ARCH__ >= 900
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
#else  // Adding -0 keeps the sign of a zero.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(0x80008000));
#endif
  } else {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

/// a * b + c, rounded once.
template <class T>
TURNOUT_DEVICE uint32_t multiply_add_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (same_type<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <class T>
TURNOUT_DEVICE uint32_t narrow_pair(float low, float high) {
  uint32_t result;
  if constexpr (same_type<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  }
  return result;
}

template <class T>
TURNOUT_DEVICE FloatPair widen_pair(uint32_t pair) {
  if constexpr (same_type<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
  } else {
    FloatPair result;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(result.low), "=f"(result.high)
        : "r"(pair));
    return result;
  }
}

/// Two E4M3 bytes, `low` first. Saturates to +-448; a NaN becomes 0x7F. Needs `has_fp8`.
TURNOUT_DEVICE uint32_t narrow_e4m3_pair(float low, float high) {
  uint16_t result;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(result) : "f"(high), "f"(low));
  return result;
}

/// An f16 pair from the two E4M3 bytes of `codes`.
TURNOUT_DEVICE uint32_t widen_e4m3_pair(uint16_t codes) {
#if __CUDA_ARCH__ >= 890
  uint32_t result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(codes));
  return result;
#else
  // One place below an f16's sign, the bits are the value over 256. Only a NaN's carry on from
  // there, into the top bit of the exponent.
  const uint32_t spread = permute(codes, 0, 0x1404);
  const uint32_t magnitudes = spread >> 1 & 0x3F803F80;
  const uint32_t with_nan = and_or(magnitudes + 0x00800080, 0x40004000, magnitudes);
  return multiply_pair<f16>(and_or(spread, 0x80008000, with_nan), 0x5C005C00);
#endif
}

/// Rounds and saturates to [-128, 127]; a NaN becomes 0.
TURNOUT_DEVICE int narrow_s8(float value) {
  int result;
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(result) : "f"(value));
  return result;
}

/// NaN if either operand is.
TURNOUT_DEVICE float min_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

TURNOUT_DEVICE float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

/// 2^value to about 22 bits. Subnormals become zero, here and in `reciprocal_approx`.
TURNOUT_DEVICE float exp2_approx(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

TURNOUT_DEVICE float reciprocal_approx(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

}  // namespace turnout::tile::ptx
