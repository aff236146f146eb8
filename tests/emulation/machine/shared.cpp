// Addresses of shared memory, ldmatrix and stmatrix.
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

Quad ldmatrix(SharedAddress from) {
  Warp& warp = *current->warp;
  Quad matrices;
  warp.operands[current->lane] = from;
  warp.targets[current->lane] = &matrices;
  if (!gather_lanes("ldmatrix")) return matrices;

  for (int lane = 0; lane < warp_threads; ++lane) {
    const uint8_t* row = current->block->shared.at(warp.operands[lane], 16, 16, "ldmatrix");
    for (int pair = 0; pair < 4; ++pair) {
      auto* to = static_cast<Quad*>(warp.targets[lane % 8 * 4 + pair]);
      std::memcpy(&to->word[lane / 8], row + 4 * pair, 4);
    }
  }
  release_lanes();
  return matrices;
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
