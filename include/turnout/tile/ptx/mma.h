// A single warp's matrix multiply (mma.sync), with both operands in registers.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// A whole warp. Computes d[16, 8] += a[16, K] * b[8, K]^T, for 32 bytes of K. Except in e4m3,
/// which needs `has_fp8`, it gives the same bits as wgmma. `d` and `a` are laid out as a warp's
/// part of wgmma's (see wgmma.h). Lane 4g + t holds bytes 4t to 4t + 3 of row g of `b` in `b_low`,
/// and those 16 further on in `b_high`.
template <class T>
TURNOUT_DEVICE void mma(typename T::Sum* d, const Quad& a, uint32_t b_low, uint32_t b_high) {
#define TURNOUT_MMA(shape, types, sum)                                                       \
  asm volatile("mma.sync.aligned." shape ".row.col." types                                   \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
               : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3])                                  \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b_low), \
                 "r"(b_high))
  if constexpr (same_type<T, bf16>) {
    TURNOUT_MMA("m16n8k16", "f32.bf16.bf16.f32", "+f");
  } else if constexpr (same_type<T, f16>) {
    TURNOUT_MMA("m16n8k16", "f32.f16.f16.f32", "+f");
  } else if constexpr (same_type<T, e4m3>) {
    TURNOUT_MMA("m16n8k32", "f32.e4m3.e4m3.f32", "+f");
  } else {
    TURNOUT_MMA("m16n8k32", "s32.s8.s8.s32", "+r");
  }
#undef TURNOUT_MMA
}

}  // namespace turnout::tile::ptx
