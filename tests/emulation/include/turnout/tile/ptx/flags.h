// Stands in for the header of the same name under include/, which has the contracts.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

// Threads change only inside wrappers that wait, so plain code is atomic.
inline uint32_t load_relaxed(const uint32_t* from) { return *from; }
inline Quad load_relaxed(const Quad* from) { return *from; }
inline uint64_t load_acquire(const uint64_t* from) { return *from; }
void store_relaxed(uint32_t* to, uint32_t value);
inline void store_global(Quad* to, const Quad& value) { *to = value; }
void add_release(uint64_t* to, uint64_t value);
uint64_t compare_and_swap(uint64_t* to, uint64_t expected, uint64_t value);
inline void prefetch_line(const void*) {}
void poll_again();

}  // namespace turnout::tile::ptx
