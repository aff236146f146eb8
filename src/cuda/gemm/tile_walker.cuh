// The tiles of one block, in order. Each warp walks them by itself.
#pragma once

#include "cuda/gemm/params.h"
#include "turnout/tile/ptx/warp.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

struct Tile {
  int expert;
  int first_row;
  int rows;
  int channel_tile;
};

/// Tile `number` of the whole product, with no rows if there is none.
TURNOUT_DEVICE Tile look_up_tile(const TileParams& params, unsigned number) {
  const TileTable table = params.table;
  int row_tiles = params.most_row_tiles;
  if (table.tiles != nullptr) row_tiles = min(*table.count, row_tiles);
  const unsigned band_tiles = params.band * params.channel_tiles;
  int index = static_cast<int>(number / band_tiles) * params.band;
  unsigned channel_tile = number % band_tiles;
  // With bands of one, the table's entry loads without waiting for its count.
  if (params.band > 1) {
    const unsigned band = max(min(params.band, row_tiles - index), 1);
    index += static_cast<int>(channel_tile % band);
    channel_tile /= band;
  }
  const int clamped = min(index, params.most_row_tiles - 1);
  Tile tile = {0, clamped * table.width, min(table.width, params.rows - clamped * table.width),
               static_cast<int>(channel_tile)};
  if (table.tiles != nullptr) {
    const RowTile entry = table.tiles[clamped];
    tile = {entry.expert, entry.first_row, entry.rows, tile.channel_tile};
  }
  if (index >= row_tiles || tile.channel_tile >= params.channel_tiles) return {};
  return tile;
}

/// A whole warp. Each lane looks up one of the next 32 tiles, so divisions and loads are paid once
/// for them all.
template <class Visit>
TURNOUT_DEVICE void for_each_tile(const TileParams& params, Visit visit) {
#pragma unroll 1
  for (unsigned first = 0;; first += 32) {
    const Tile own = look_up_tile(params, blockIdx.x + (first + threadIdx.x % 32) * gridDim.x);
    const int own_expert_and_rows = own.expert << 8 | own.rows;
#pragma unroll 1
    for (int lane = 0; lane < 32; ++lane) {
      const int expert_and_rows = ptx::shuffle(own_expert_and_rows, lane);
      if (expert_and_rows == 0) return;
      visit(Tile{expert_and_rows >> 8, ptx::shuffle(own.first_row, lane), expert_and_rows & 255,
                 ptx::shuffle(own.channel_tile, lane)});
    }
  }
}

}  // namespace turnout::cuda
