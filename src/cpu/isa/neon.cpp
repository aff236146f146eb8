// Arm NEON with the dot products of Armv8.2.
#include <arm_neon.h>

#include "cpu/simd/prelude.h"

#ifdef __clang__
TURNOUT_BEGIN_TARGET("dotprod")
#else
TURNOUT_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

#define TURNOUT_VECTOR_BYTES 16
#include "cpu/simd/vector.h"

namespace turnout::cpu {
namespace {

// Up to 20 of the 32 registers hold accumulators.
constexpr int float_rows = 5;
constexpr int integer_rows = 5;
constexpr int decoding_rows = 4;
constexpr int tile_pairs(int rows) { return rows <= 2 ? 4 : 2; }

constexpr bool converts_fp16 = true;

TURNOUT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

TURNOUT_INLINE uint8x8_t load_four(const void* source) {
  return vreinterpret_u8_u32(vdup_n_u32(load<uint32_t>(source)));
}
TURNOUT_INLINE Ints load_bytes(const void* source) {
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(load_four(source)))));
}
TURNOUT_INLINE Words load_halves(const void* source) { return vmovl_u16(load<uint16x4_t>(source)); }
TURNOUT_INLINE Floats load_fp16(const void* source) {
  return vcvt_f32_f16(load<float16x4_t>(source));
}

/// Moved into float16's fields, a code keeps its subnormals and has a bias that is 8 too large.
TURNOUT_INLINE Floats load_e4m3(const void* source) {
  const int16x4_t moved = vget_low_s16(vshll_n_s8(vreinterpret_s8_u8(load_four(source)), 7));
  return vcvt_f32_f16(vreinterpret_f16_s16(vbic_s16(moved, vdup_n_s16(0x4000))));
}

TURNOUT_INLINE void store_bytes(void* target, Ints values) {
  const int16x4_t shorts = vmovn_s32(values);
  store(target, vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}
TURNOUT_INLINE void store_halves(void* target, Words values) { store(target, vmovn_u32(values)); }
TURNOUT_INLINE void store_fp16(void* target, Floats values) { store(target, vcvt_f16_f32(values)); }

TURNOUT_INLINE Bytes lookup_bytes(const void* table, Bytes codes) {
  return vqtbl1q_s8(load<int8x16_t>(table), uint8x16_t(codes));
}
TURNOUT_INLINE Bytes double_e2m1(Bytes codes) { return lookup_bytes(doubled_e2m1, codes); }

/// The dot products have their sums built in, so nothing can be reordered.
TURNOUT_INLINE void pin(Ints& /*value*/) {}

using NibblePartial = Ints;
TURNOUT_INLINE Ints dot_nibbles(Ints acc, Ints weights, Ints x) {
  return vdotq_s32(acc, int8x16_t(weights), int8x16_t(x));
}
TURNOUT_INLINE Ints widen(Ints acc) { return acc; }

/// Both sides of the instruction are signed, so the stored bias is taken off first.
constexpr int byte_bias = 0;

TURNOUT_INLINE Ints dot_bytes(Ints acc, Ints weights, Ints x) {
  return dot_nibbles(acc, Ints(Words(weights) ^ 0x80808080U), x);
}

}  // namespace
}  // namespace turnout::cpu

#include "cpu/simd/dequantize.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/multiply.h"
#include "cpu/simd/multiply_strided.h"
#include "cpu/simd/stage.h"
#include "cpu/simd/step.h"

constinit const turnout::cpu::Kernels turnout::cpu::neon_kernels = {
    stage,   multiply,     multiply_floats_strided, run_epilogue,
    combine, step_kernels, dequantize_transposed};

TURNOUT_END_TARGET
