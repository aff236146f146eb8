// AVX2 with VNNI's dot product of bytes, as Intel's desktop CPUs have it.
#include "cpu/isa/x86.h"
#include "cpu/simd/prelude.h"

TURNOUT_BEGIN_TARGET("avx2,fma,f16c,avxvnni")

#include "cpu/isa/avx2.h"

namespace turnout::cpu {
namespace {

constexpr int integer_rows = 6;

/// The dot products have their sums built in, so nothing can be reordered.
TURNOUT_INLINE void pin(Ints& /*value*/) {}

TURNOUT_INLINE Ints dot_bytes(Ints acc, Ints weights, Ints x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(acc), __m256i(weights), __m256i(x)));
}

using NibblePartial = Ints;
TURNOUT_INLINE Ints dot_nibbles(Ints acc, Ints weights, Ints x) {
  return dot_bytes(acc, weights, x);
}
TURNOUT_INLINE Ints widen(Ints acc) { return acc; }

}  // namespace
}  // namespace turnout::cpu

#include "cpu/simd/joined_nibbles.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/stage.h"

namespace turnout::cpu {
namespace {

void multiply_any(const Tile& tile) {
  if (tile.gemm->operand != Operand::int8) return avx2_kernels.multiply(tile);
  multiply_integers<JoinedInt4Dot, JoinedInt4RunDot, JoinedNibbles>(tile);
}

}  // namespace

const Kernels& avx_vnni_kernels() {
  static const Kernels kernels = {stage,
                                  multiply_any,
                                  avx2_kernels.multiply_strided,
                                  avx2_kernels.run_epilogue,
                                  avx2_kernels.combine,
                                  avx2_kernels.step,
                                  avx2_kernels.dequantize_transposed};
  return kernels;
}

}  // namespace turnout::cpu

TURNOUT_END_TARGET
