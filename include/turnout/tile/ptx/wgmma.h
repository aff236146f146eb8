// Warpgroup matrix multiplies (wgmma). All 128 threads of a warpgroup make each call together.
//
// One wgmma computes d[64, Width] = a[64, K] * b[Width, K]^T (+ d), where K is 32 bytes of T and
// both operands are K-major. Lane 4g + t of warp w holds, with r = 16w + g:
//
//     d[4j + 2h + c]   row r + 8h, column 8j + 2t + c
//     a.word[2s + h]   row r + 8h, bytes 16s + 4t to 16s + 4t + 3
//
// It runs asynchronously: `d`, `a` and the shared memory behind the descriptors must be left alone
// until a `wgmma_wait` covers it, except that a later wgmma of the same width may add to `d`.
#pragma once

#include "turnout/tile/ptx/wgmma_operands.h"
#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// Orders earlier writes to registers before the wgmma that follow.
TURNOUT_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Closes a group of the wgmma issued since the last commit.
TURNOUT_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Returns once all but the newest `Pending` groups of this warp are complete.
template <int Pending>
TURNOUT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// `run<T>(d, a, b, accumulate)` uses the first Width / 2 elements of `d`. `b` is a matrix
/// descriptor, and `a` is one or a Quad. Widths are 8 and the multiples of 16 up to 256. With
/// `run<T, true>`, for 16-bit types, `b` is [K, Width] and its rows are contiguous.
template <int Width>
struct Wgmma;

// clang-format off
#define TURNOUT_WGMMA_ASM(width, types, constraint, flag, operands, ...)                          \
  asm volatile("{.reg .pred add; setp.ne.b32 add, %" #flag ", 0;\n"                               \
               "wgmma.mma_async.sync.aligned.m64n" #width types                                   \
               " {" TURNOUT_NAMES_##width "}, " operands ";}"                                     \
               : TURNOUT_SUMS_##width(constraint)                                                 \
               : "r"(static_cast<int>(accumulate)), __VA_ARGS__)

#define TURNOUT_WGMMA_BY_TYPE(width, flag, operands, transposes, ...)                             \
  if constexpr (same_type<T, bf16>) {                                                             \
    TURNOUT_WGMMA_ASM(width, "k16.f32.bf16.bf16", "+f", flag,                                     \
                      operands ", add, 1, 1" transposes, __VA_ARGS__);                            \
  } else if constexpr (same_type<T, f16>) {                                                       \
    TURNOUT_WGMMA_ASM(width, "k16.f32.f16.f16", "+f", flag,                                       \
                      operands ", add, 1, 1" transposes, __VA_ARGS__);                            \
  } else if constexpr (same_type<T, e4m3>) {                                                      \
    TURNOUT_WGMMA_ASM(width, "k32.f32.e4m3.e4m3", "+f", flag, operands ", add, 1, 1",             \
                      __VA_ARGS__);                                                               \
  } else {                                                                                        \
    TURNOUT_WGMMA_ASM(width, "k32.s32.s8.s8", "+r", flag, operands ", add", __VA_ARGS__);         \
  }

#define TURNOUT_DEFINE_WGMMA(width, flag, b_at, b_turned, a0, a1, a2, a3)                         \
  template <>                                                                                     \
  struct Wgmma<width> {                                                                           \
    template <class T, bool RowsAreK = false>                                                     \
    static TURNOUT_DEVICE void run(typename T::Sum* d, uint64_t a, uint64_t b, bool accumulate) { \
      TURNOUT_WGMMA_BY_TYPE(width, flag, "%" #a0 ", %" #b_at, ", 0, %" #b_turned, "l"(b),         \
                            "n"(int{RowsAreK}), "l"(a))                                           \
    }                                                                                             \
    template <class T, bool RowsAreK = false>                                                     \
    static TURNOUT_DEVICE void run(typename T::Sum* d, const Quad& a, uint64_t b,                 \
                                   bool accumulate) {                                             \
      TURNOUT_WGMMA_BY_TYPE(width, flag, "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_at,     \
                            ", %" #b_turned, "l"(b), "n"(int{RowsAreK}), "r"(a.word[0]),          \
                            "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]))                       \
    }                                                                                             \
  };
// clang-format on

TURNOUT_FOR_EACH_WIDTH(TURNOUT_DEFINE_WGMMA)

#undef TURNOUT_DEFINE_WGMMA
#undef TURNOUT_WGMMA_BY_TYPE
#undef TURNOUT_WGMMA_ASM

}  // namespace turnout::tile::ptx
