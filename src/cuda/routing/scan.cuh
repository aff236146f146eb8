// Prefix sums over experts, and the table of row tiles that follows from them.
#pragma once

#include "cuda/common/device.cuh"
#include "cuda/routing/row_tiles.h"

namespace turnout::cuda {

inline constexpr int scan_warps = 16;
inline constexpr int scan_threads = scan_warps * tile::warp_threads;
inline constexpr int scan_scratch_count = 2 * scan_warps;

/// A whole warp. Combines the values of this lane and all below it.
template <class T, class Combine>
TURNOUT_DEVICE T warp_scan(T value, Combine combine) {
  const int lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T below = ptx::shuffle(value, lane - distance);
    if (lane >= distance) value = combine(value, below);
  }
  return value;
}

/// A warp with an expert in each lane. Returns how many tiles come before this expert's if the
/// widest go first. Few experts make few waves of tiles, and the last wave should have the short
/// ones.
TURNOUT_DEVICE int wider_tiles(int rows, int tiles, int experts) {
  const int lane = static_cast<int>(threadIdx.x);
  const int key = rows / max(tiles, 1) * 32 + 31 - lane;
  int before = 0;
  for (int other = 0; other < experts; ++other) {
    const int count = ptx::shuffle(tiles, other);
    before += ptx::shuffle(key, other) > key ? count : 0;
  }
  return before;
}

/// A whole CTA of `scan_threads`. Lays the experts' rows end to end from `first_row`, and returns
/// the end. One thread calls `rows_of(expert)` and then `place(expert, first row, rows)` for each.
/// If `table` has tiles, they are written too. Ends with a CTA-wide barrier.
template <class RowsOf, class Place>
TURNOUT_DEVICE int lay_out_experts(int experts, int first_row, const TileTable& table,
                                   int32_t* scratch, RowsOf rows_of, Place place) {
  const auto add = [](int a, int b) { return a + b; };
  const int thread = static_cast<int>(threadIdx.x);
  int first_tile = 0;
  for (int expert = thread; expert - thread < experts; expert += scan_threads) {
    const int rows = expert < experts ? rows_of(expert) : 0;
    const int tiles = table.tiles != nullptr ? ceil_div(rows, table.width) : 0;
    int row = warp_scan(rows, add);
    int tile = warp_scan(tiles, add);
    if (thread % 32 == 31) {
      scratch[thread / 32 * 2] = row;
      scratch[thread / 32 * 2 + 1] = tile;
    }
    ptx::block_sync();
    row -= rows;
    tile -= tiles;
#pragma unroll
    for (int warp = 0; warp < scan_warps; ++warp) {
      if (warp == thread / 32) {
        row += first_row;
        tile += first_tile;
      }
      first_row += scratch[warp * 2];
      first_tile += scratch[warp * 2 + 1];
    }
    if (experts <= 32 && thread < 32 && table.width > 64) tile = wider_tiles(rows, tiles, experts);
    if (expert < experts) place(expert, row, rows);
    for (int i = 0; i < tiles; ++i) {
      table.tiles[tile + i] = cut_row_tile(expert, row, rows, table, i);
    }
    ptx::block_sync();
  }
  if (table.tiles != nullptr && thread == 0) table.publish_count(first_tile);
  return first_row;
}

}  // namespace turnout::cuda
