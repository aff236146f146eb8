// AVX-512 with VNNI. Bfloat16 operands reach it only on a CPU that has their dot product.
#include "cpu/isa/x86.h"
#include "cpu/simd/prelude.h"

TURNOUT_BEGIN_TARGET(
    "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16,prfchw")

#include "cpu/isa/avx512.h"
#include "cpu/simd/decode_pairs.h"
#include "cpu/simd/dequantize.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/joined_nibbles.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/multiply_strided.h"
#include "cpu/simd/stage.h"
#include "cpu/simd/step.h"

namespace turnout::cpu {
namespace {

struct Bf16Dot : FloatDot {
  static constexpr int parts = 2;

  TURNOUT_INLINE static Accumulator dot(Accumulator acc, Ints weights, const std::byte* x) {
    return _mm512_dpbf16_ps(acc, __m512bh(weights), __m512bh(splat(load<int32_t>(x))));
  }

  template <WeightDecoder Decoder>
  static void run(const Tile& tile) {
    multiply_as<Bf16Dot, Decoder>(tile);
  }
};

void multiply_any(const Tile& tile) {
  if (tile.gemm->operand == Operand::bfloat16) return with_pair_decoder<Bf16Dot>(tile);
  if (tile.gemm->operand == Operand::float32) return multiply_floats(tile);
  multiply_integers<JoinedInt4Dot, JoinedInt4RunDot, JoinedNibbles>(tile);
}

struct PairValues {
  static constexpr int bytes = 2;
  static constexpr int x_bytes = 2;
  static constexpr int parts = 1;
  static constexpr bool splits_pairs = true;

  TURNOUT_INLINE static Ints along(const std::byte* at, int /*part*/) { return load<Ints>(at); }
  TURNOUT_INLINE static Ints across(const std::byte* at, int64_t stride, int v) {
    return Ints(pair_rows(load<Words>(at), load<Words>(at + stride), v));
  }
  TURNOUT_INLINE static Floats dot(Floats acc, Ints weights, Ints x) {
    return _mm512_dpbf16_ps(acc, __m512bh(weights), __m512bh(x));
  }
};

void multiply_any_strided(const Tile& tile, const StridedTile& strided, const StridedTile& next) {
  if (tile.gemm->operand == Operand::bfloat16) {
    return multiply_strided<PairValues>(tile, strided, next);
  }
  multiply_floats_strided(tile, strided, next);
}

}  // namespace

constinit const Kernels avx512_kernels = {stage,   multiply_any, multiply_any_strided, run_epilogue,
                                          combine, step_kernels, dequantize_transposed};

}  // namespace turnout::cpu

TURNOUT_END_TARGET
