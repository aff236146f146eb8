// Addresses of shared memory, and stmatrix.
#include "turnout/tile/ptx/shared.h"

#include <cstring>

#include "machine/scheduler.h"

namespace turnout::emulation {

void* checked_shared_pointer(SharedAddress address, uint32_t alignment) {
  // No bytes, because a pointer may name the end of memory or an empty array there.
  return current->block->shared.at(address, 0, alignment, "shared_pointer");
}

}  // namespace turnout::emulation

namespace turnout::tile::ptx {

using namespace emulation;

uint8_t* shared_memory() { return shared_pointer<uint8_t>(SharedMemory::first_address); }

SharedAddress shared_address(const void* pointer) {
  return current->block->shared.address_of(pointer);
}

void stmatrix_transposed(SharedAddress to, const Quad& matrices) {
  Warp& warp = *current->warp;
  warp.operands[current->lane] = to;
  warp.matrices[current->lane] = matrices;
  if (!gather_lanes("stmatrix_transposed")) return;

  for (int lane = 0; lane < warp_threads; ++lane) {
    const int matrix = lane / 8;
    const int column = lane % 8;
    uint16_t values[8];
    for (int row = 0; row < 8; ++row) {
      const uint32_t pair = warp.matrices[4 * row + column / 2].word[matrix];
      values[row] = static_cast<uint16_t>(pair >> (column % 2 * 16));
    }
    std::memcpy(current->block->shared.at(warp.operands[lane], 16, 16, "stmatrix"), values, 16);
  }
  release_lanes();
}

}  // namespace turnout::tile::ptx
