// Addresses of shared memory, ldmatrix and stmatrix.
#include "turnout/tile/ptx/shared.h"

#include <cstring>

#include "machine/card.h"
#include "machine/scheduler.h"

namespace turnout::emulation {

void* checked_shared_pointer(SharedAddress address, uint32_t alignment) {
  // No bytes, because a pointer may name the end of memory or an empty array there.
  return current->block->shared.at(address, 0, alignment, "shared_pointer");
}

namespace {

tile::Quad load_matrices(SharedAddress from, bool transposed) {
  Warp& warp = *current->warp;
  tile::Quad matrices;
  warp.operands[current->lane] = from;
  warp.targets[current->lane] = &matrices;
  if (!gather_lanes(transposed ? "ldmatrix_transposed" : "ldmatrix")) return matrices;

  for (int lane = 0; lane < warp_threads; ++lane) {
    const uint8_t* row = current->block->shared.at(warp.operands[lane], 16, 16, "ldmatrix");
    for (int column = 0; column < 8; ++column) {
      const int g = transposed ? column : lane % 8;
      const int along = transposed ? lane % 8 : column;
      auto* to = static_cast<uint8_t*>(warp.targets[g * 4 + along / 2]);
      std::memcpy(to + lane / 8 * 4 + along % 2 * 2, row + 2 * column, 2);
    }
  }
  release_lanes();
  return matrices;
}

}  // namespace
}  // namespace turnout::emulation

namespace turnout::tile::ptx {

using namespace emulation;

uint8_t* shared_memory() { return shared_pointer<uint8_t>(SharedMemory::first_address); }

SharedAddress shared_address(const void* pointer) {
  return current->block->shared.address_of(pointer);
}

Quad ldmatrix(SharedAddress from) { return load_matrices(from, false); }

Quad ldmatrix_transposed(SharedAddress from) { return load_matrices(from, true); }

void stmatrix_transposed(SharedAddress to, const Quad& matrices) {
  Warp& warp = *current->warp;
  warp.operands[current->lane] = to;
  warp.matrices[current->lane] = matrices;
  if (!gather_lanes("stmatrix_transposed")) return;
  require(has_tma(), "stmatrix");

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
