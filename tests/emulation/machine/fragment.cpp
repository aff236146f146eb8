// ldmatrix.
#include "turnout/tile/ptx/fragment.h"

#include <cstring>

#include "machine/scheduler.h"

namespace turnout::tile::ptx {

using namespace emulation;

Quad load_matrices(SharedAddress from) {
  Warp& warp = *current->warp;
  const int own = current->lane;
  warp.operands[own] = from;
  if (gather_lanes("load_matrices")) {
    for (int lane = 0; lane < warp_threads; ++lane) {
      const uint8_t* row = current->block->shared.at(warp.operands[lane], 16, 16, "ldmatrix");
      for (int t = 0; t < 4; ++t) {
        std::memcpy(&warp.loaded[lane % 8 * 4 + t].word[lane / 8], row + 4 * t, 4);
      }
    }
    release_lanes();
  }
  return warp.loaded[own];
}

}  // namespace turnout::tile::ptx
