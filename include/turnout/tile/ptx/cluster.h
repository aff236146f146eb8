// Clusters of two CTAs. An address names the same place in either CTA's shared memory.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// Every thread of both CTAs. Orders their accesses, `mbarrier_init` included.
TURNOUT_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// One thread. As `mbarrier_arrive`, in the other CTA, which must not have ended.
TURNOUT_DEVICE void arrive_at_peer(SharedAddress barrier, bool arrives) {
  asm volatile(
      "{\n"
      ".reg .pred arrives;\n"
      ".reg .b32 remote;\n"
      "setp.ne.b32 arrives, %1, 0;\n"
      "mapa.shared::cluster.u32 remote, %0, %2;\n"
      "@arrives mbarrier.arrive.shared::cluster.b64 _, [remote];\n"
      "}" ::"r"(barrier),
      "r"(static_cast<int>(arrives)), "r"(~blockIdx.x & 1)
      : "memory");
}

/// One thread. Stores a word in the other CTA, and counts its four bytes on `barrier` there.
TURNOUT_DEVICE void send_to_peer(SharedAddress to, uint32_t value, SharedAddress barrier) {
  asm volatile(
      "{\n"
      ".reg .b32 word, remote;\n"
      "mapa.shared::cluster.u32 word, %0, %3;\n"
      "mapa.shared::cluster.u32 remote, %2, %3;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [word], %1, [remote];\n"
      "}" ::"r"(to),
      "r"(value), "r"(barrier), "r"(~blockIdx.x & 1)
      : "memory");
}

/// One thread. As `tma_load_bulk`, into both CTAs and on both their barriers, with one read.
TURNOUT_DEVICE void tma_multicast(SharedAddress to, const void* from, uint32_t bytes,
                                  SharedAddress barrier, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1], %2, [%3], %4, %5;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "h"(uint16_t{3}), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

}  // namespace turnout::tile::ptx
