// No intrinsics: the compiler maps 16-byte vectors to whatever its baseline has, SSE2 on x86-64.
#include "cpu/simd/prelude.h"

#define TURNOUT_VECTOR_BYTES 16
#include "cpu/simd/vector.h"

namespace turnout::cpu {
namespace {

constexpr int float_rows = 4;
constexpr int integer_rows = 3;
constexpr int decoding_rows = 2;
constexpr int tile_pairs(int rows) { return rows == 1 ? 2 : 1; }

using FourBytes = uint8_t __attribute__((vector_size(4)));
using FourHalves = uint16_t __attribute__((vector_size(8)));

constexpr bool converts_fp16 = false;

TURNOUT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

TURNOUT_INLINE Words load_halves(const void* source) {
  return __builtin_convertvector(load<FourHalves>(source), Words);
}
TURNOUT_INLINE Ints load_bytes(const void* source) {
  const Words spread =
      (Words{} + load<uint32_t>(source)) & Words{0xFF, 0xFF00, 0xFF0000, 0xFF000000};
  const Words halves = (spread | spread >> 16) & 0xFFFF;
  return Ints((halves | halves >> 8) & 0xFF);
}

/// `widen_magnitude` of core/numbers.h, times 2^(Bias - 15).
template <int Mantissa>
TURNOUT_INLINE Ints widen_magnitudes(Ints codes) {
  constexpr float subnormal_step = 1.0F / (1 << (14 + Mantissa));
  const Ints normal = (codes << (23 - Mantissa)) + ((127 - 15) << 23);
  return codes < (1 << Mantissa) ? Ints(to_floats(codes) * subnormal_step) : normal;
}

TURNOUT_INLINE Floats load_fp16(const void* source) {
  const Words codes = load_halves(source);
  const Ints magnitudes = Ints(codes & 0x7FFF);
  const Words special = Words(magnitudes >= 0x7C00) & float_infinity_bits;
  return Floats(Words(widen_magnitudes<10>(magnitudes)) | special | (codes & 0x8000) << 16);
}
TURNOUT_INLINE Floats load_e4m3(const void* source) {
  const Ints codes = load_bytes(source);
  return Floats(Words(widen_magnitudes<3>(codes & 0x7F)) | Words(codes & 0x80) << 24);
}

TURNOUT_INLINE void store_bytes(void* target, Ints values) {
  store(target, __builtin_convertvector(values, FourBytes));
}
TURNOUT_INLINE void store_halves(void* target, Words values) {
  store(target, __builtin_convertvector(values, FourHalves));
}
TURNOUT_INLINE void store_fp16(void* target, Floats values) {
  Words codes{};
  for (int i = 0; i < lanes; ++i) codes[i] = float_to_fp16(values[i]);
  store_halves(target, codes);
}

__attribute__((noinline)) Bytes lookup_bytes(const void* table, Bytes codes) {
  for (int i = 0; i < vector_bytes; ++i)
    codes[i] = static_cast<const int8_t*>(table)[codes[i] & 15];
  return codes;
}

TURNOUT_INLINE void pin(Shorts& /*value*/) {}

/// `doubled_e2m1` by arithmetic, as SSE2 cannot look bytes up.
TURNOUT_INLINE Bytes double_e2m1(Bytes codes) {
  const Bytes index = codes & 7;
  const Bytes magnitude = index + ((index > 4) & (index - 4)) + ((index == 7) & 2);
  const Bytes is_negative = codes > 7;
  return (magnitude ^ is_negative) - is_negative;
}

TURNOUT_INLINE Shorts even_products(Ints weights, Ints x) {
  return (Shorts(weights) & 0xFF) * (Shorts(Halves(x) << 8) >> 8);
}
TURNOUT_INLINE Shorts odd_products(Ints weights, Ints x) {
  return Shorts(Halves(weights) >> 8) * (Shorts(x) >> 8);
}

/// Each 16-bit lane accumulates 16 of a run's 32 inputs, and 16 * 15 * 128 cannot overflow it.
using NibblePartial = Shorts;
TURNOUT_INLINE Shorts dot_nibbles(Shorts acc, Ints weights, Ints x) {
  return acc + even_products(weights, x) + odd_products(weights, x);
}
TURNOUT_INLINE Ints widen(Shorts acc) { return (Ints(Words(acc) << 16) >> 16) + (Ints(acc) >> 16); }

constexpr int byte_bias = int8_bias;

TURNOUT_INLINE Ints dot_bytes(Ints acc, Ints weights, Ints x) {
  return acc + widen(even_products(weights, x)) + widen(odd_products(weights, x));
}

}  // namespace
}  // namespace turnout::cpu

#include "cpu/simd/dequantize.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/multiply_strided.h"
#include "cpu/simd/stage.h"
#include "cpu/simd/step.h"

constinit const turnout::cpu::Kernels turnout::cpu::portable_kernels = {
    stage,   multiply,     multiply_floats_strided, run_epilogue,
    combine, step_kernels, dequantize_transposed};
