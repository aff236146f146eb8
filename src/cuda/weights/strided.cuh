// What the kernels do for the weights of strided.h.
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

/// The same by cp.async, for a whole warp, which takes one of `Parts`. A lane has the same 16 bytes
/// of each of its rows.
template <class Policy, int Parts = 1>
TURNOUT_DEVICE void gather_strided_block(tile::SharedAddress to, const ByteTensor* tensors,
                                         GatePlace gate, int expert, int panel, int block, int lane,
                                         int part = 0) {
  const bool has_halves = gate == GatePlace::first_half;
  const int output = panel * (has_halves ? panel_rows / 2 : panel_rows);
  const int input = block * strided_block_inputs;
  const bool is_narrow = Policy::is_transposed && has_halves;
  const int row_pieces = is_narrow ? 4 : 8;
  const int piece = lane & (row_pieces - 1);
  const int own_row = is_narrow ? lane >> 2 : lane >> 3;
  const int row_step = is_narrow ? tile::warp_threads / 4 : tile::warp_threads / 8;
  const int byte = (Policy::is_transposed ? output : input) * Policy::Element::bytes + piece * 16;
  const int first_row = Policy::is_transposed ? input : output;
  const int present = min(max(static_cast<int>(tensors->row_bytes) - byte, 0), 16);
  const int rows = present > 0 ? static_cast<int>(tensors->rows) - first_row : 0;
  const int64_t start = expert * tensors->depth_stride + first_row * tensors->row_stride + byte;
  constexpr int passes = code_bytes / 16 / tile::warp_threads;
#pragma unroll
  for (int i = 0; i < passes / Parts; ++i) {
    const int pass = part * (passes / Parts) + i;
    const int half = has_halves ? pass / (passes / 2) : 0;
    const int row = own_row + (pass - half * (passes / 2)) * row_step;
    const int swizzled = piece ^ (is_narrow ? row >> 1 & 3 : row & 7);
    const auto* data = static_cast<const uint8_t*>(tensors[half].data);
    ptx::cp_async_16(to + (pass * tile::warp_threads + lane - piece + swizzled) * 16,
                     row < rows ? data + start + row * tensors->row_stride : data,
                     row < rows ? present : 0);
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
