// The kinds of product. Each says how a group's sum starts, grows, and joins its row's total:
//
//     parts          of a step; see decode.h
//     rows           the most that a register tile holds
//     chunk_inputs   a whole number of groups
//     Partial        the type of a sum over a run of up to 32 inputs
//     join           adds a run's sum to the group's, where their types differ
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
  static constexpr int fewest_inputs = std::is_same_v<Partial, Floats> ? smallest_group : 32;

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
  TURNOUT_INLINE static Sum join(Sum sum, Partial run, const std::byte* /*scale*/) {
    return sum + widen(run);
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

/// int8_group: the runs of `Integers`, each times the row's scale for it. A group's sum is float32.
template <class Integers>
struct ScaledRuns : Arithmetic<Floats, typename Integers::Partial> {
  using Partial = typename Integers::Partial;
  static constexpr int parts = 1;
  static constexpr int rows = Integers::rows;
  /// With AVX-512 on a Xeon, int4 chunks of 256 inputs were 3% faster than those of 512.
  static constexpr int chunk_inputs = vector_bytes == 64 ? 256 : Integers::chunk_inputs;

  TURNOUT_INLINE static Floats start(const std::byte* term, const std::byte* zeros) {
    constexpr int bias = std::is_same_v<Integers, ByteProducts> ? byte_bias - int8_bias : 0;
    const Floats shared = splat(load<float>(term));
    return zeros == nullptr ? shared : shared * to_floats(load_bytes(zeros) + bias);
  }
  TURNOUT_INLINE static Partial dot(Partial sum, Ints weights, const std::byte* x) {
    return Integers::dot(sum, weights, x);
  }
  TURNOUT_INLINE static Floats join(Floats sum, Partial run, const std::byte* scale) {
    if constexpr (std::is_same_v<Partial, Ints>) {
      return multiply_add(to_floats(run), splat(load<float>(scale)), sum);
    } else {
      return multiply_add(to_floats(widen(run)), splat(load<float>(scale)), sum);
    }
  }
  TURNOUT_INLINE static void add(float* total, Floats sum, Floats scales, const std::byte*) {
    store(total, multiply_add(sum, scales, load<Floats>(total)));
  }
};

}  // namespace
}  // namespace turnout::cpu
