// The tiles of one block, in order. Each role walks them by itself.
#pragma once

#include "cuda/gemm/params.h"

namespace turnout::cuda {

struct Tile {
  int expert;
  int first_row;
  int rows;  ///< 0 past the last tile.
  int channel_tile;
};

class TileWalker {
 public:
  TURNOUT_DEVICE explicit TileWalker(const TileParams& params) : params_(params) {
    row_tiles_ = params.table.tiles != nullptr ? *params.table.count
                                               : ceil_div(params.dense_rows, params.table.width);
    const unsigned band_tiles = params.band * params.channel_tiles;
    band_start_ = static_cast<int>(blockIdx.x / band_tiles) * params.band;
    within_band_ = static_cast<int>(blockIdx.x % band_tiles);
    upcoming_ = look_up();
  }

  /// Reads one tile ahead, so that the table's latency hides behind the tile in hand.
  TURNOUT_DEVICE bool next(Tile& tile) {
    tile = upcoming_;
    if (tile.rows == 0) return false;
    band_start_ += params_.bands_a_step * params_.band;
    within_band_ += params_.tiles_a_step;
    if (within_band_ >= params_.band * params_.channel_tiles) {
      within_band_ -= params_.band * params_.channel_tiles;
      band_start_ += params_.band;
    }
    upcoming_ = look_up();
    return true;
  }

 private:
  TURNOUT_DEVICE Tile look_up() const {
    const int band = min(params_.band, row_tiles_ - band_start_);
    if (band <= 0 || within_band_ >= band * params_.channel_tiles) return {};
    const int channel_tile =
        band == 1 ? within_band_ : static_cast<int>(static_cast<unsigned>(within_band_) / band);
    const int index = band_start_ + within_band_ - channel_tile * band;
    if (params_.table.tiles == nullptr) {
      const int first_row = index * params_.table.width;
      return {0, first_row, min(params_.table.width, params_.dense_rows - first_row), channel_tile};
    }
    const RowTile rows = params_.table.tiles[index];
    return {rows.expert, rows.first_row, rows.rows, channel_tile};
  }

  const TileParams& params_;
  int row_tiles_;
  int band_start_;
  int within_band_;
  Tile upcoming_;
};

}  // namespace turnout::cuda
