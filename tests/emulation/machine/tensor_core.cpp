#include "machine/tensor_core.h"

#include <cstring>

#include "core/numbers.h"

// Every step is exact or rounds once, so the instruction set changes no result.
#if defined(__x86_64__) && defined(__GLIBC__)
#define TURNOUT_VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define TURNOUT_VECTORIZED
#endif
#define TURNOUT_INLINE [[gnu::always_inline]] inline

namespace turnout::emulation {
namespace {

constexpr float least_normal_e4m3 = 0x1p-6F;

template <Element Type>
constexpr int depth = Type == Element::bf16 || Type == Element::f16 ? 16 : 32;

template <Element Type>
TURNOUT_INLINE void widen(float* to, const OperandRow& from) {
  uint16_t halves[16];
  std::memcpy(halves, from.bytes, sizeof(halves));
#pragma omp simd
  for (int k = 0; k < depth<Type>; ++k) {
    if constexpr (Type == Element::bf16) to[k] = bf16_to_float(halves[k]);
    if constexpr (Type == Element::f16) to[k] = fp16_to_float(halves[k]);
    if constexpr (Type == Element::e4m3) to[k] = e4m3_to_float(from.bytes[k]);
    if constexpr (Type == Element::s8) to[k] = static_cast<int8_t>(from.bytes[k]);
  }
}

// A float holds each product exactly, and for s8 their sum too.
template <Element Type>
TURNOUT_INLINE void add_column(SumColumn& sums, const float (*a)[warp_rows], const float* b) {
#pragma omp simd
  for (int row = 0; row < warp_rows; ++row) {
    float dot = 0;
#pragma GCC unroll 32
    for (int k = 0; k < depth<Type>; ++k) dot += a[k][row] * b[k];
    if constexpr (Type == Element::s8) {
      sums.row[row] += static_cast<uint32_t>(static_cast<int32_t>(dot));
    } else {
      sums.row[row] = float_to_bits(bits_to_float(sums.row[row]) + dot);
    }
  }
}

TURNOUT_INLINE float larger(float a, float b) { return a > b ? a : b; }

/// The power of two that `value`'s exponent field stands for, in a type whose least normal number
/// is `least`. Zero for zero.
TURNOUT_INLINE float exponent_of(float value, float least) {
  const float power = bits_to_float(float_to_bits(value) & float_infinity_bits);
  return value == 0 ? 0 : larger(power, least);
}

// FP8 keeps 13 bits after the point. The products and the old sum are aligned to the largest
// exponent among them and cut there, and their total is cut again.
TURNOUT_INLINE void add_fp8_column(SumColumn& sums, const float (*a)[warp_rows],
                                   const float (*a_exponents)[warp_rows], const float* b) {
  float b_exponents[32];
#pragma omp simd
  for (int k = 0; k < 32; ++k) b_exponents[k] = exponent_of(b[k], least_normal_e4m3);
#pragma omp simd
  for (int row = 0; row < warp_rows; ++row) {
    const float old = bits_to_float(sums.row[row]);
    float largest = larger(exponent_of(old, 0), 0x1p-100F);
#pragma GCC unroll 32
    for (int k = 0; k < 32; ++k) largest = larger(a_exponents[k][row] * b_exponents[k], largest);
    const float to_units = 0x1p13F / largest;
    float units = 0.0F + __builtin_truncf(old * to_units);
#pragma GCC unroll 32
    for (int k = 0; k < 32; ++k) units += __builtin_truncf(a[k][row] * b[k] * to_units);
    sums.row[row] = float_to_bits(units / to_units) & ~0x3FFU;
  }
}

template <Element Type>
TURNOUT_INLINE void multiply_add_as(SumColumn* sums, const OperandRow* a, const OperandRow* b,
                                    int width) {
  alignas(64) float values[depth<Type>];
  alignas(64) float a_by_k[depth<Type>][warp_rows];
  for (int row = 0; row < warp_rows; ++row) {
    widen<Type>(values, a[row]);
    for (int k = 0; k < depth<Type>; ++k) a_by_k[k][row] = values[k];
  }
  if constexpr (Type == Element::e4m3) {
    alignas(64) float exponents[depth<Type>][warp_rows];
    for (int k = 0; k < depth<Type>; ++k) {
      for (int row = 0; row < warp_rows; ++row) {
        exponents[k][row] = exponent_of(a_by_k[k][row], least_normal_e4m3);
      }
    }
    for (int column = 0; column < width; ++column) {
      widen<Type>(values, b[column]);
      add_fp8_column(sums[column], a_by_k, exponents, values);
    }
  } else {
    for (int column = 0; column < width; ++column) {
      widen<Type>(values, b[column]);
      add_column<Type>(sums[column], a_by_k, values);
    }
  }
}

TURNOUT_VECTORIZED void dispatch(SumColumn* sums, const OperandRow* a, const OperandRow* b,
                                 int width, Element element) {
  switch (element) {
    case Element::bf16: return multiply_add_as<Element::bf16>(sums, a, b, width);
    case Element::f16: return multiply_add_as<Element::f16>(sums, a, b, width);
    case Element::e4m3: return multiply_add_as<Element::e4m3>(sums, a, b, width);
    case Element::s8: return multiply_add_as<Element::s8>(sums, a, b, width);
  }
}

}  // namespace

void multiply_add(SumColumn* sums, const OperandRow* a, const OperandRow* b, int width,
                  Element element) {
  dispatch(sums, a, b, width, element);
}

}  // namespace turnout::emulation
