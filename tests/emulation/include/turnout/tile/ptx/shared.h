// Stands in for the header of the same name under include/, which has the contracts.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::emulation {

void* checked_shared_pointer(tile::SharedAddress address, uint32_t alignment);

}  // namespace turnout::emulation

namespace turnout::tile::ptx {

uint8_t* shared_memory();
SharedAddress shared_address(const void* pointer);

template <class T>
T* shared_pointer(SharedAddress address) {
  return static_cast<T*>(emulation::checked_shared_pointer(address, alignof(T)));
}

/// Lies at the start of the dynamic kind, so an emulated kernel has one T and is launched with
/// room.
template <class T>
T* static_shared_memory() {
  return reinterpret_cast<T*>(shared_memory());
}

Quad ldmatrix(SharedAddress from);
Quad ldmatrix_transposed(SharedAddress from);
void stmatrix_transposed(SharedAddress to, const Quad& matrices);

}  // namespace turnout::tile::ptx
