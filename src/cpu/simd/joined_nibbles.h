// int4 weights on VNNI, whose dot product takes whole bytes without saturating.
#pragma once

#include "cpu/simd/decode.h"
#include "cpu/simd/dot.h"

namespace turnout::cpu {
namespace {

/// Decodes both int4 codes of a byte with one mask, where separating them takes three instructions.
/// The panel's low half multiplies the whole byte, low + 16 * high, and its high half multiplies
/// 16 * high. `after_group` then separates the two accumulators.
struct JoinedNibbles : Nibbles {
  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int, Ints) {
    const Words both = load<Words>(step + first * 4);
    return Ints(half == 0 ? both : both & 0xF0F0F0F0U);
  }
};

struct JoinedInt4Dot : Int4Dot {
  static void before_group(Accumulator& low, Accumulator& high) {
    high *= 16;
    low += high;
  }
  static void after_group(Accumulator& low, Accumulator& high) {
    low -= high;
    high >>= 4;
  }
};

struct JoinedInt4RunDot : ScaledRunDot<Int4Dot> {
  static void before_group(Accumulator& low, Accumulator& high) {
    high *= 16.0F;
    low += high;
  }
  static void after_group(Accumulator& low, Accumulator& high) {
    low -= high;
    high *= 1.0F / 16;
  }
};

}  // namespace
}  // namespace turnout::cpu
