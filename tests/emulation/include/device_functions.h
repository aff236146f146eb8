// CUDA's intrinsics, as far as the kernels use them.
#pragma once

#include <math.h>

#include <concepts>
#include <cstdint>

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }

inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }

inline int __float2int_rn(float value) {
  if (value != value) return 0;
  if (value >= 0x1p31F) return INT32_MAX;
  return value <= -0x1p31F ? INT32_MIN : static_cast<int>(nearbyintf(value));
}

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits == 0 ? 32 : __builtin_clz(bits); }

template <std::integral T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <std::integral T>
T max(T a, T b) {
  return a < b ? b : a;
}

inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

// Threads change only inside the wrappers of tile/ptx, so plain code is atomic.
inline unsigned atomicInc(unsigned* address, unsigned limit) {
  const unsigned old = *address;
  *address = old >= limit ? 0 : old + 1;
  return old;
}

inline unsigned atomicOr(unsigned* to, unsigned value) {
  const unsigned old = *to;
  *to = old | value;
  return old;
}

inline int atomicAdd(int* to, int value) {
  const int old = *to;
  *to = static_cast<int>(static_cast<uint32_t>(old) + static_cast<uint32_t>(value));
  return old;
}
