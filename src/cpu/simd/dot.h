// The dot product for each type of operand. A group of inputs is accumulated in registers, and then
// scaled into the tile's accumulators in memory:
//
//     start          a group's first value: zero, or the row's zero-point compensation (rows.h)
//     dot            adds one part of a step (decode.h) to a `Partial`
//     join           adds the `Partial` of 32 inputs to the `Accumulator`, if their types differ
//     add            scales the group's result, and adds it to the tile's
//     rows           the most rows in a register tile
//     chunk_inputs   the length of a chunk (chunk.h), a whole number of groups
#pragma once

#include "cpu/simd/vector.h"

namespace turnout::cpu {
namespace {

template <class AccumulatorType, class PartialType = AccumulatorType>
struct DotBase {
  using Accumulator = AccumulatorType;
  using Partial = PartialType;

  /// The smallest group. prepack.cpp asserts that integer codes have none below 32.
  static constexpr int fewest_inputs = std::is_same_v<Partial, Floats> ? smallest_group : 32;

  /// Hooks on the accumulators of two channels whose codes share a byte: see joined_nibbles.h.
  static void before_group(Accumulator& /*low*/, Accumulator& /*high*/) {}
  static void after_group(Accumulator& /*low*/, Accumulator& /*high*/) {}
};

struct FloatDot : DotBase<Floats> {
  static constexpr int parts = 4;
  static constexpr int rows = float_rows;
  static constexpr int chunk_inputs = 128;

  TURNOUT_INLINE static Floats start(const std::byte* /*compensation*/,
                                     const std::byte* /*zeros*/) {
    return Floats{};
  }
  TURNOUT_INLINE static Floats dot(Floats acc, Ints weights, const std::byte* x) {
    return multiply_add(Floats(weights), splat(load<float>(x)), acc);
  }
  /// `x_scale` is null unless the row has a scale for each group.
  TURNOUT_INLINE static void add(float* tile_acc, Floats acc, Floats scales,
                                 const std::byte* x_scale) {
    if (x_scale != nullptr) scales *= load<float>(x_scale);
    store(tile_acc, multiply_add(acc, scales, load<Floats>(tile_acc)));
  }
};

/// int4 weights. The zero point is subtracted once a group, through the row's compensation.
struct Int4Dot : DotBase<Ints, NibblePartial> {
  static constexpr int parts = 1;
  static constexpr int rows = integer_rows;
  static constexpr int chunk_inputs = 512;

  TURNOUT_INLINE static Ints start(const std::byte* compensation, const std::byte* zeros) {
    const Ints shared = splat(load<int32_t>(compensation));
    return zeros == nullptr ? shared : shared * load_bytes(zeros);
  }
  TURNOUT_INLINE static Partial dot(Partial acc, Ints weights, const std::byte* x) {
    return dot_nibbles(acc, weights, splat(load<int32_t>(x)));
  }
  TURNOUT_INLINE static Ints join(Ints acc, Partial run, const std::byte* /*scale*/) {
    return acc + widen(run);
  }
  TURNOUT_INLINE static void add(float* tile_acc, Ints acc, Floats scales, const std::byte*) {
    store(tile_acc, multiply_add(to_floats(acc), scales, load<Floats>(tile_acc)));
  }
};

/// int8 weights, whose accumulators stay exact int32.
struct Int8Dot : DotBase<Ints> {
  static constexpr int parts = 1;
  static constexpr int rows = integer_rows;
  static constexpr int chunk_inputs = 256;

  TURNOUT_INLINE static Ints start(const std::byte* compensation, const std::byte* /*zeros*/) {
    return splat(load<int32_t>(compensation));
  }
  TURNOUT_INLINE static Ints dot(Ints acc, Ints weights, const std::byte* x) {
    return dot_bytes(acc, weights, splat(load<int32_t>(x)));
  }
  TURNOUT_INLINE static void add(float* tile_acc, Ints acc, Floats /*scales*/, const std::byte*) {
    store(tile_acc, load<Ints>(tile_acc) + acc);
  }
};

/// For int8_group. `Integers` multiplies each run of 32 inputs, and the result times the run's
/// scale is accumulated in float32.
template <class Integers>
struct ScaledRunDot : DotBase<Floats, typename Integers::Partial> {
  using Partial = typename Integers::Partial;
  static constexpr int parts = 1;
  static constexpr int rows = Integers::rows;
  /// With AVX-512 on a Xeon, int4 chunks of 256 inputs were 3% faster than those of 512.
  static constexpr int chunk_inputs = vector_bytes == 64 ? 256 : Integers::chunk_inputs;

  TURNOUT_INLINE static Floats start(const std::byte* compensation, const std::byte* zeros) {
    constexpr int bias = std::is_same_v<Integers, Int8Dot> ? byte_bias - int8_bias : 0;
    const Floats shared = splat(load<float>(compensation));
    return zeros == nullptr ? shared : shared * to_floats(load_bytes(zeros) + bias);
  }
  TURNOUT_INLINE static Partial dot(Partial acc, Ints weights, const std::byte* x) {
    return Integers::dot(acc, weights, x);
  }
  TURNOUT_INLINE static Floats join(Floats acc, Partial run, const std::byte* scale) {
    if constexpr (std::is_same_v<Partial, Ints>) {
      return multiply_add(to_floats(run), splat(load<float>(scale)), acc);
    } else {
      return multiply_add(to_floats(widen(run)), splat(load<float>(scale)), acc);
    }
  }
  TURNOUT_INLINE static void add(float* tile_acc, Floats acc, Floats scales, const std::byte*) {
    store(tile_acc, multiply_add(acc, scales, load<Floats>(tile_acc)));
  }
};

}  // namespace
}  // namespace turnout::cpu
