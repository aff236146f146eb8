// Stands in for the header of the same name under include/, which has the contracts.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

void bar_sync(int id, int threads);
inline void bar_sync_unaligned(int id, int threads) { bar_sync(id, threads); }
void bar_arrive(int id, int threads);
void block_sync();
void mbarrier_init(SharedAddress barrier, int arrivals);
void mbarrier_arrive(SharedAddress barrier, bool arrives = true);
void mbarrier_arrive_expect(SharedAddress barrier, uint32_t bytes);
void mbarrier_wait(SharedAddress barrier, uint32_t parity);
bool mbarrier_test(SharedAddress barrier, uint32_t parity);
void fence_proxy_async();
inline void fence_proxy_async_global() {}
void wait_for_previous_kernel();
inline void launch_dependents() {}

// The operands' addresses have escaped, so the compiler moves no access across a wait anyway.
inline void pin(float&) {}
inline void pin(int32_t&) {}
inline void pin(uint32_t&) {}
inline void pin(const uint8_t*&) {}
inline void pin(uint8_t*&) {}

}  // namespace turnout::tile::ptx
