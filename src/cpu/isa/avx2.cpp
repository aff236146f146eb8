// AVX2 with FMA and F16C.
#include "cpu/isa/x86.h"
#include "cpu/simd/prelude.h"

TURNOUT_BEGIN_TARGET("avx2,fma,f16c")

#include "cpu/isa/avx2.h"

namespace turnout::cpu {
namespace {

constexpr int integer_rows = 4;  ///< Their dot products need registers for temporaries.

TURNOUT_INLINE void pin(Shorts& value) { TURNOUT_PIN(value, "+x"); }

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

#include "cpu/simd/dequantize.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/multiply_strided.h"
#include "cpu/simd/stage.h"
#include "cpu/simd/step.h"

constinit const turnout::cpu::Kernels turnout::cpu::avx2_kernels = {
    stage,   multiply,     multiply_floats_strided, run_epilogue,
    combine, step_kernels, dequantize_transposed};

TURNOUT_END_TARGET
