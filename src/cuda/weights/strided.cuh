// What both kernels do for the weights of strided.h.
#pragma once

#include "cuda/common/device.cuh"
#include "cuda/weights/strided.h"

namespace turnout::cuda {

/// One thread. Starts to copy a block, all of which counts on `barrier`. What lies outside the
/// weight arrives as zeros.
template <class Policy>
TURNOUT_DEVICE void copy_strided_block(tile::SharedAddress to, const tile::TensorMap* maps,
                                       GatePlace gate, int expert, int panel, int block,
                                       tile::SharedAddress barrier, tile::Eviction eviction) {
  const bool has_halves = gate == GatePlace::first_half;
  const int output = panel * (has_halves ? panel_rows / 2 : panel_rows);
  const int input = block * strided_block_inputs;
  const int byte = (Policy::is_transposed ? output : input) * Policy::Element::bytes;
  const int row = Policy::is_transposed ? input : output;
  ptx::tma_load_3d(to, maps, byte, row, expert, barrier, eviction);
  if (has_halves) {
    ptx::tma_load_3d(to + half_block_bytes, maps + 1, byte, row, expert, barrier, eviction);
  }
}

/// A whole warp, for GatePlace::alternating. Lane 4g + t comes with the accumulators of the warp's
/// rows g and g + 8, and leaves with those of rows 2g and 2g + 1: the gate and up of channel g.
TURNOUT_DEVICE void pair_alternating_rows(float& low, float& high, int lane) {
  const bool is_odd = (lane & 4) != 0;
  const bool is_late = lane >= 16;
  const int even_source = (lane & 12) * 2 + (lane & 3);
  const float first = ptx::shuffle(is_odd ? high : low, even_source + (is_late ? 4 : 0));
  const float second = ptx::shuffle(is_odd ? low : high, even_source + (is_late ? 0 : 4));
  low = is_late ? second : first;
  high = is_late ? first : second;
}

}  // namespace turnout::cuda
