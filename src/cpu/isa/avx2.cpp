// AVX2 with FMA and F16C.
#include "cpu/isa/x86.h"
#include "cpu/simd/prelude.h"

TURNOUT_BEGIN_TARGET("avx2,fma,f16c")

#define TURNOUT_VECTOR_BYTES 32
#include "cpu/simd/vector.h"

namespace turnout::cpu {
namespace {

// Of 16 registers, 12 hold float accumulators, or 8 integer ones beside their temporaries.
constexpr int float_rows = 6;
constexpr int integer_rows = 4;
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

TURNOUT_INLINE void pin(Shorts& value) { TURNOUT_PIN(value, "+x"); }

constexpr int byte_bias = int8_bias;

/// Through 16-bit factors, because the byte instruction would saturate at 255 * 127 * 2.
TURNOUT_INLINE Ints dot_bytes(Ints acc, Ints weights, Ints x) {
  const Shorts even_x = Shorts(Halves(x) << 8) >> 8;
  const __m256i even = _mm256_madd_epi16(__m256i(Halves(weights) & 0xFF), __m256i(even_x));
  const __m256i odd = _mm256_madd_epi16(__m256i(Halves(weights) >> 8), __m256i(Shorts(x) >> 8));
  return acc + Ints(even) + Ints(odd);
}

/// Each 16-bit lane accumulates 16 of a run's 32 inputs, and 16 * 15 * 128 cannot overflow it.
using NibblePartial = Shorts;
TURNOUT_INLINE Shorts dot_nibbles(Shorts acc, Ints weights, Ints x) {
  return acc + Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(x)));
}
TURNOUT_INLINE Ints widen(Shorts acc) {
  return Ints(_mm256_madd_epi16(__m256i(acc), _mm256_set1_epi16(1)));
}

}  // namespace
}  // namespace turnout::cpu

#include "cpu/simd/epilogue.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/multiply_strided.h"
#include "cpu/simd/stage.h"
#include "cpu/simd/step.h"

constinit const turnout::cpu::Kernels turnout::cpu::avx2_kernels = {
    stage, multiply<>, multiply_floats_strided, run_epilogue, combine, step_kernels};

TURNOUT_END_TARGET
