// Barriers and fences.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// Whole warps. Waits for `threads` threads at barrier `id` (0 to 15) and orders their accesses.
/// All that wait do so at the same place in the code.
TURNOUT_DEVICE void bar_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// The same, for warps that wait at different places.
TURNOUT_DEVICE void bar_sync_unaligned(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Whole warps. Counts among those `threads`, and releases their accesses, but does not wait.
TURNOUT_DEVICE void bar_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Every thread of the block. Takes barrier 0.
TURNOUT_DEVICE void block_sync() { asm volatile("bar.sync 0;" ::: "memory"); }

/// One thread. A phase completes after `arrivals` arrivals and all expected bytes.
TURNOUT_DEVICE void mbarrier_init(SharedAddress barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/// One thread. If it `arrives`, releases its earlier accesses to whoever waits for the phase. The
/// condition is an operand because a branch between wgmma batches makes ptxas serialize them.
TURNOUT_DEVICE void mbarrier_arrive(SharedAddress barrier, bool arrives = true) {
  asm volatile(
      "{\n"
      ".reg .pred arrives;\n"
      "setp.ne.b32 arrives, %1, 0;\n"
      "@arrives mbarrier.arrive.shared::cta.b64 _, [%0];\n"
      "}" ::"r"(barrier),
      "r"(static_cast<int>(arrives))
      : "memory");
}

/// One thread. Arrives, and makes the phase wait for `bytes` more of TMA copies.
TURNOUT_DEVICE void mbarrier_arrive_expect(SharedAddress barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Any thread. Returns once the current phase's parity differs from `parity`, and acquires what
/// the phase's arrivals released. Parity 1 passes at once on a new barrier.
TURNOUT_DEVICE void mbarrier_wait(SharedAddress barrier, uint32_t parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "again:\n"
#if __CUDA_ARCH__ >= 900
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
#else  // This one never suspends, and a warp that spins takes the others' turns to issue.
      "mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done nanosleep.u32 20;\n"
#endif
      "@!done bra again;\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// Any thread. Whether `mbarrier_wait` would return at once. If so, this acquires the same.
TURNOUT_DEVICE bool mbarrier_test(SharedAddress barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
      "selp.b32 %0, 1, 0, done;\n"
      "}"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done != 0;
}

/// One thread. Orders the shared-memory writes that it has made or acquired, those of `cp_async`
/// and `mbarrier_init` included, before later TMA copies and wgmma.
TURNOUT_DEVICE void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// The same for global memory, before later TMA copies from it.
TURNOUT_DEVICE void fence_proxy_async_global() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
}

/// Any thread. Returns once the kernel before this one has ended and its writes are visible. Until
/// then a thread may read only what was complete when that kernel called `launch_dependents`.
/// Before compute capability 9.0, kernels never overlap, and these two do nothing.
TURNOUT_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may start once every thread of this one has called this or ended.
TURNOUT_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Emits nothing. The compiler must assume that `value` changes here, so it cannot move a use
/// across a fence or a wait, nor compute anything from the value ahead of time.
TURNOUT_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TURNOUT_DEVICE void pin(int32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
TURNOUT_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
TURNOUT_DEVICE void pin(const uint8_t*& value) { asm volatile("" : "+l"(value)::"memory"); }
TURNOUT_DEVICE void pin(uint8_t*& value) { asm volatile("" : "+l"(value)::"memory"); }

}  // namespace turnout::tile::ptx
