// A single warp's matrix multiply (mma.sync), with both operands in registers.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// A whole warp. Computes d[16, 8] += a[16, 16] * b[8, 16]^T for bf16 or f16, with the same bits as
/// wgmma. `d` and `a` are laid out as a warp's part of wgmma's (see wgmma.h). Lane 4g + t holds
/// elements 2t and 2t + 1 of row g of `b` in `b_low`, and those eight further on in `b_high`.
template <class T>
TURNOUT_DEVICE void mma(float* d, const Quad& a, uint32_t b_low, uint32_t b_high) {
  static_assert(same_type<T, bf16> || same_type<T, f16>, "mma takes bf16 or f16");
#define TURNOUT_MMA(types)                                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types                                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                              \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b_low), \
                 "r"(b_high))
  if constexpr (same_type<T, bf16>) {
    TURNOUT_MMA("bf16.bf16");
  } else {
    TURNOUT_MMA("f16.f16");
  }
#undef TURNOUT_MMA
}

}  // namespace turnout::tile::ptx
