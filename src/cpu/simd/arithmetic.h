// The kinds of product. Each says how a group's sum starts, grows, and joins its row's total:
//
//     parts          of a step; see decode.h
//     rows           the most that a register tile holds
//     chunk_inputs   a whole number of groups
//     Partial        the type of a sum over up to 32 inputs
//     term           the row's term for the group; see rows.h
#pragma once

#include "cpu/simd/vector.h"

namespace turnout::cpu {
namespace {

template <class SumType, class PartialType = SumType>
struct Arithmetic {
  using Sum = SumType;
  using Partial = PartialType;

  /// In a group. Only nvfp4 has the smallest, and it has no integer products.
  static constexpr int fewest_inputs = std::is_same_v<Sum, Ints> ? 32 : smallest_group;

  /// These see the sums of two channels whose 4-bit codes share a byte.
  static void before_group(Sum& /*low*/, Sum& /*high*/) {}
  static void after_group(Sum& /*low*/, Sum& /*high*/) {}
};

struct FloatProducts : Arithmetic<Floats> {
  static constexpr int parts = 4;
  static constexpr int rows = float_rows;
  static constexpr int chunk_inputs = 128;

  TURNOUT_INLINE static Sum start(const std::byte* /*term*/, const std::byte* /*zeros*/) {
    return Sum{};
  }
  TURNOUT_INLINE static Sum dot(Sum sum, Ints weights, const std::byte* x) {
    return multiply_add(Floats(weights), splat(load<float>(x)), sum);
  }
  /// `term` is null unless it is a scale.
  TURNOUT_INLINE static void add(float* total, Sum sum, Floats scales, const std::byte* term) {
    if (term != nullptr) scales *= load<float>(term);
    store(total, multiply_add(sum, scales, load<Floats>(total)));
  }
};

/// int4 weights. The zero point enters once a group, through the row's term.
struct NibbleProducts : Arithmetic<Ints, NibbleSums> {
  static constexpr int parts = 1;
  static constexpr int rows = integer_rows;
  static constexpr int chunk_inputs = 512;

  TURNOUT_INLINE static Sum start(const std::byte* term, const std::byte* zeros) {
    const Ints shared = splat(load<int32_t>(term));
    return zeros == nullptr ? shared : shared * load_bytes(zeros);
  }
  TURNOUT_INLINE static Partial dot(Partial sum, Ints weights, const std::byte* x) {
    return dot_nibbles(sum, weights, splat(load<int32_t>(x)));
  }
  TURNOUT_INLINE static void add(float* total, Sum sum, Floats scales, const std::byte* /*term*/) {
    store(total, multiply_add(to_floats(sum), scales, load<Floats>(total)));
  }
};

/// int8 weights, whose totals stay exact int32.
struct ByteProducts : Arithmetic<Ints> {
  static constexpr int parts = 1;
  static constexpr int rows = integer_rows;
  static constexpr int chunk_inputs = 256;

  TURNOUT_INLINE static Sum start(const std::byte* term, const std::byte* /*zeros*/) {
    return splat(load<int32_t>(term));
  }
  TURNOUT_INLINE static Sum dot(Sum sum, Ints weights, const std::byte* x) {
    return dot_bytes(sum, weights, splat(load<int32_t>(x)));
  }
  TURNOUT_INLINE static void add(float* total, Sum sum, Floats /*scales*/, const std::byte*) {
    store(total, load<Ints>(total) + sum);
  }
};

}  // namespace
}  // namespace turnout::cpu
