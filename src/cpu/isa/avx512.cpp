// AVX-512 with VNNI. Bfloat16 operands reach it only on a CPU that has their dot product.
#include "cpu/isa/x86.h"
#include "cpu/simd/prelude.h"

TURNOUT_BEGIN_TARGET(
    "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16,prfchw")

#include "cpu/isa/avx512.h"
#include "cpu/simd/decode_pairs.h"
#include "cpu/simd/finish.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/multiply_strided.h"
#include "cpu/simd/stage.h"

namespace turnout::cpu {
namespace {

struct PairProducts : FloatProducts {
  static constexpr int parts = 2;

  TURNOUT_INLINE static Sum dot(Sum sum, Ints weights, const std::byte* x) {
    return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(splat(load<int32_t>(x))));
  }

  template <class Codes>
  static void run(const Tile& tile) {
    multiply_as<PairProducts, Codes>(tile);
  }
};

/// Two int4 codes for one mask, where separating them takes three instructions. The panel's low
/// half multiplies whole bytes, low + 16 * high, and its high half multiplies 16 * high.
struct JoinedNibbles : Nibbles {
  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int, Ints) {
    const Words both = load<Words>(step + first * 4);
    return Ints(half == 0 ? both : both & 0xF0F0F0F0U);
  }
};

struct JoinedNibbleProducts : NibbleProducts {
  static void before_group(Sum& low, Sum& high) {
    high *= 16;
    low += high;
  }
  static void after_group(Sum& low, Sum& high) {
    low -= high;
    high >>= 4;
  }
};

struct JoinedNibbleRuns : ScaledRuns<NibbleProducts> {
  static void before_group(Sum& low, Sum& high) {
    high *= 16.0F;
    low += high;
  }
  static void after_group(Sum& low, Sum& high) {
    low -= high;
    high *= 1.0F / 16;
  }
};

void multiply_any(const Tile& tile) {
  if (tile.product->operand == Operand::bfloat16) return with_pair_codes<PairProducts>(tile);
  multiply<JoinedNibbleProducts, JoinedNibbleRuns, JoinedNibbles>(tile);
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
  TURNOUT_INLINE static Floats dot(Floats sum, Ints weights, Ints x) {
    return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(x));
  }
};

void multiply_any_strided(const Tile& tile, const StridedTile& strided, const StridedTile& next) {
  if (tile.product->operand == Operand::bfloat16) {
    return multiply_strided<PairValues>(tile, strided, next);
  }
  multiply_floats_strided(tile, strided, next);
}

}  // namespace

constinit const Kernels avx512_kernels = {stage, multiply_any, multiply_any_strided, finish,
                                          combine};

}  // namespace turnout::cpu

TURNOUT_END_TARGET
