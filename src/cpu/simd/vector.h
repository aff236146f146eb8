// Vectors of TURNOUT_VECTOR_BYTES bytes. The compiler supplies their operators; a cast between two
// of them keeps the bits. An instruction set defines what operators cannot express:
//
//     multiply_add                                a * b + c
//     load_bytes, load_halves                     widen unsigned integers, one to a lane
//     load_fp16, load_e4m3                        widen floats; E4M3 is divided by 256, NaN ignored
//     converts_fp16                               whether `load_fp16` is one instruction
//     store_bytes, store_halves, store_fp16       the reverse
//     double_e2m1                                 E2M1 codes, one to a byte, to twice their values
//     lookup_bytes                                codes below 16, one to a byte, through a table
//     pin                                         stops the compiler from reordering sums
//     dot_bytes, byte_bias                        adds four (unsigned - 128 + byte_bias) * signed
//     dot_nibbles, NibblePartial, widen           the same for small codes, perhaps in 16 bits
//     float_rows, integer_rows, tile_pairs        the shape of a register tile
//     decoding_rows                               the most rows that decode weights in registers
#pragma once

#include "cpu/simd/prelude.h"

namespace turnout::cpu {
namespace {

constexpr int vector_bytes = TURNOUT_VECTOR_BYTES;
constexpr int lanes = vector_bytes / 4;

using Floats = float __attribute__((vector_size(vector_bytes)));
using Ints = int32_t __attribute__((vector_size(vector_bytes)));
using Words = uint32_t __attribute__((vector_size(vector_bytes)));
using Shorts = int16_t __attribute__((vector_size(vector_bytes)));
using Halves = uint16_t __attribute__((vector_size(vector_bytes)));
using Bytes = int8_t __attribute__((vector_size(vector_bytes)));

template <class T>
TURNOUT_INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

template <class T>
TURNOUT_INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof(T));
}

constexpr int8_t doubled_e2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

TURNOUT_INLINE Floats splat(float value) { return value - Floats{}; }
TURNOUT_INLINE Ints splat(int32_t value) { return value - Ints{}; }

TURNOUT_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
TURNOUT_INLINE Ints to_ints(Floats values) { return __builtin_convertvector(values, Ints); }

/// A NaN in `value` passes through, in both.
TURNOUT_INLINE Floats at_most(Floats value, float limit) {
  return splat(limit) < value ? splat(limit) : value;
}
TURNOUT_INLINE Floats at_least(Floats value, float limit) {
  return splat(limit) > value ? splat(limit) : value;
}

TURNOUT_INLINE Floats absolute(Floats value) { return Floats(Words(value) & float_magnitude_mask); }

/// To nearest even, for magnitudes below 2^22.
TURNOUT_INLINE Floats round_to_integer(Floats value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

/// Combines the lanes by halves, with an `operation` that takes vectors and scalars alike.
template <class Operation>
TURNOUT_INLINE int32_t reduce(Ints values, const Operation& operation) {
  using Four = int32_t __attribute__((vector_size(16)));
  Four parts[lanes / 4];
  std::memcpy(parts, &values, sizeof(parts));
  for (int i = 1; i < lanes / 4; ++i) parts[0] = operation(parts[0], parts[i]);
  const Four last = parts[0];
  return operation(operation(last[0], last[1]), operation(last[2], last[3]));
}

}  // namespace
}  // namespace turnout::cpu
