// AMX's eight tile registers. Sixteen channels of a panel's steps are already the layout of a tile
// of weights.
//
//     0 to 3   accumulators
//     4, 5     rows
//     6, 7     weights
#pragma once

#include "cpu/isa/avx512.h"

namespace turnout::cpu {
namespace {

constexpr int tile_rows = 16;

/// GCC's tile intrinsics do not tell it that they touch memory.
TURNOUT_INLINE void order_memory() { std::atomic_signal_fence(std::memory_order_seq_cst); }

/// `depth_bytes` of each row go into one instruction.
inline void configure_tiles(int height, int depth_bytes) {
  struct alignas(cache_line) {
    uint8_t palette = 1;
    uint8_t unused[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } config;
  for (int tile = 0; tile < 8; ++tile) {
    config.row_bytes[tile] = static_cast<uint16_t>(tile == 4 || tile == 5 ? depth_bytes : 64);
    config.rows[tile] = static_cast<uint8_t>(tile < 6 ? height : depth_bytes / 4);
  }
  // The address escapes here, so that the fence keeps every store above.
  const void* volatile address = &config;
  order_memory();
  _tile_loadconfig(address);
  order_memory();
}

}  // namespace
}  // namespace turnout::cpu
