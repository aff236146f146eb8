// Global memory through which the CTAs of one launch talk. Each call is one thread's.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// Reads from L2, never from a stale line of L1, and orders nothing else.
TURNOUT_DEVICE uint32_t load_relaxed(const uint32_t* from) {
  uint32_t value = 0;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

/// Each of the four words is read whole, but they may be of different ages.
TURNOUT_DEVICE Quad load_relaxed(const Quad* from) {
  Quad value;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.word[0]), "=r"(value.word[1]), "=r"(value.word[2]), "=r"(value.word[3])
               : "l"(from)
               : "memory");
  return value;
}

TURNOUT_DEVICE void store_relaxed(uint32_t* to, uint32_t value) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

/// A plain store, for a pointer whose memory space `pin` has hidden from the compiler.
TURNOUT_DEVICE void store_global(Quad* to, const Quad& value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value.word[0]),
               "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3])
               : "memory");
}

/// Acquires what was released by the `add_release` whose sum it sees.
TURNOUT_DEVICE uint64_t load_acquire(const uint64_t* from) {
  uint64_t value = 0;
  asm volatile("ld.acquire.gpu.global.b64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

/// Releases the writes that this thread has made or acquired.
TURNOUT_DEVICE void add_release(uint64_t* to, uint64_t value) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

/// Stores `value` if `to` holds `expected`, and returns what it held. Orders nothing else.
TURNOUT_DEVICE uint64_t compare_and_swap(uint64_t* to, uint64_t expected, uint64_t value) {
  uint64_t old = 0;
  asm volatile("atom.relaxed.gpu.global.cas.b64 %0, [%1], %2, %3;"
               : "=l"(old)
               : "l"(to), "l"(expected), "l"(value)
               : "memory");
  return old;
}

/// A hint, which is safe also while another kernel writes there.
TURNOUT_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Belongs in every loop that waits on global memory. A load's own latency is pause enough for a
/// GPU; the emulation lets other warps run here.
TURNOUT_DEVICE void poll_again() {}

}  // namespace turnout::tile::ptx
