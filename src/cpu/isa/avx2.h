// The primitives of simd/vector.h for AVX2, apart from the dot products of bytes.
#pragma once

#define TURNOUT_VECTOR_BYTES 32
#include "cpu/simd/vector.h"

namespace turnout::cpu {
namespace {

// 12 of the 16 registers hold accumulators.
constexpr int float_rows = 6;
constexpr int decoding_rows = 4;
constexpr int tile_pairs(int rows) { return rows == 1 ? 4 : rows == 2 ? 2 : 1; }

constexpr bool converts_fp16 = true;

TURNOUT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

TURNOUT_INLINE __m128i load_eight(const void* source) {
  return _mm_loadl_epi64(static_cast<const __m128i*>(source));
}
TURNOUT_INLINE Ints load_bytes(const void* source) {
  return Ints(_mm256_cvtepu8_epi32(load_eight(source)));
}
TURNOUT_INLINE Words load_halves(const void* source) {
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(source)));
}
TURNOUT_INLINE Floats load_fp16(const void* source) {
  return _mm256_cvtph_ps(load<__m128i>(source));
}

/// Moved into float16's fields, a code keeps its subnormals and has a bias that is 8 too large.
TURNOUT_INLINE Floats load_e4m3(const void* source) {
  const __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(load_eight(source)), 7);
  return _mm256_cvtph_ps(moved & _mm_set1_epi16(~0x4000));
}

TURNOUT_INLINE __m128i high_half(__m256i values) { return _mm256_extracti128_si256(values, 1); }

TURNOUT_INLINE void store_bytes(void* target, Ints values) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(values)), high_half(__m256i(values)));
  store(target, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}
TURNOUT_INLINE void store_halves(void* target, Words values) {
  store(target,
        _mm_packus_epi32(_mm256_castsi256_si128(__m256i(values)), high_half(__m256i(values))));
}
TURNOUT_INLINE void store_fp16(void* target, Floats values) {
  store(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

TURNOUT_INLINE Bytes lookup_bytes(const void* table, Bytes codes) {
  const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Bytes(_mm256_shuffle_epi8(entries, __m256i(codes)));
}
TURNOUT_INLINE Bytes double_e2m1(Bytes codes) { return lookup_bytes(doubled_e2m1, codes); }

constexpr int byte_bias = int8_bias;

}  // namespace
}  // namespace turnout::cpu
