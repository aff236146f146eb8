// What tests may set and ask of the emulated device. Exported as C, for ctypes.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

/// A launch's schedule follows from `seed` and from how many launches came since this call.
void turnout_emulation_set_seed(uint64_t seed);

/// Before the first launch. At first the card is a Hopper GPU (90) of three SMs.
void turnout_emulation_set_card(int capability, int sm_count, uint32_t cta_shared_bytes);

/// Frees the threads' stacks. A process has too few mappings to keep those of many cards.
void turnout_emulation_release_memory();

/// Replaces the calling thread's context, and returns the earlier one. 0 is none, and an odd number
/// stands for a context on another GPU.
uintptr_t turnout_emulation_exchange_context(uintptr_t context);

/// Several GPUs at once. After this call, each of `ranks` host threads calls `enter_rank`, makes
/// its launches and calls `leave_rank`. One runs at a time, and `seed` decides which.
void turnout_emulation_start_ranks(int ranks, uint64_t seed);
void turnout_emulation_enter_rank(int rank);
void turnout_emulation_leave_rank();

/// Whether the kernel at `offset` in this library, as `nm` prints it, has run to its end.
bool turnout_emulation_has_run(uint64_t offset);
}
#pragma GCC visibility pop
