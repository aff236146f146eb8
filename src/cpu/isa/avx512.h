// The primitives of simd/vector.h for AVX-512. The AMX kernels use them too.
#pragma once

#define TURNOUT_VECTOR_BYTES 64
#include "cpu/simd/vector.h"

namespace turnout::cpu {
namespace {

// 24 of the 32 registers hold accumulators.
constexpr int float_rows = 6;
constexpr int integer_rows = 6;
constexpr int decoding_rows = 6;
constexpr int tile_pairs(int /*rows*/) { return 2; }

constexpr bool converts_fp16 = true;

TURNOUT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

TURNOUT_INLINE Ints load_bytes(const void* source) {
  return Ints(_mm512_cvtepu8_epi32(load<__m128i>(source)));
}
TURNOUT_INLINE Words load_halves(const void* source) {
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(source)));
}
TURNOUT_INLINE Floats load_fp16(const void* source) {
  return _mm512_cvtph_ps(load<__m256i>(source));
}

/// Moved into float16's fields, a code keeps its subnormals and has a bias that is 8 too large.
TURNOUT_INLINE Floats load_e4m3(const void* source) {
  const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(source)), 7);
  return _mm512_cvtph_ps(moved & _mm256_set1_epi16(~0x4000));
}

TURNOUT_INLINE void store_bytes(void* target, Ints values) {
  store(target, _mm512_cvtepi32_epi8(__m512i(values)));
}
TURNOUT_INLINE void store_halves(void* target, Words values) {
  store(target, _mm512_cvtepi32_epi16(__m512i(values)));
}
TURNOUT_INLINE void store_fp16(void* target, Floats values) {
  store(target, _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}

TURNOUT_INLINE Bytes lookup_bytes(const void* table, Bytes codes) {
  return Bytes(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(codes)));
}
TURNOUT_INLINE Bytes double_e2m1(Bytes codes) { return lookup_bytes(doubled_e2m1, codes); }

/// The dot products have their sums built in, so nothing can be reordered.
TURNOUT_INLINE void pin(Ints& /*value*/) {}

constexpr int byte_bias = int8_bias;

TURNOUT_INLINE Ints dot_bytes(Ints acc, Ints weights, Ints x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(acc), __m512i(weights), __m512i(x)));
}

using NibblePartial = Ints;
TURNOUT_INLINE Ints dot_nibbles(Ints acc, Ints weights, Ints x) {
  return dot_bytes(acc, weights, x);
}
TURNOUT_INLINE Ints widen(Ints acc) { return acc; }

/// Reads the low five bits of each index.
TURNOUT_INLINE Halves lookup_halves(Halves table, Halves indices) {
  return Halves(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
}

}  // namespace
}  // namespace turnout::cpu
