// How an expert's rows are cut into tiles.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace turnout::cuda {

struct alignas(16) RowTile {
  int32_t expert;
  int32_t first_row;
  int32_t rows;
};

struct TileCounters {
  int32_t row_tiles = 0;
  uint32_t claims[2] = {};     ///< From which each GEMM's CTAs claim their tiles.
  uint64_t early_writers = 0;  ///< See HandOver.
};

/// What the plan leaves for the GEMMs.
struct TileTable {
  RowTile* tiles = nullptr;
  TileCounters* counters = nullptr;
  int32_t width = 0;  ///< The most rows that a tile has: 8 or a multiple of 16.
  /// A tile's cost is that of its rows rounded up to this, which divides `width`.
  int32_t unit = 0;

  bool clustered = false;  ///< Two CTAs share each tile's weights, and have half its rows each.

  int cta_width() const { return clustered ? width / 2 : width; }

  TURNOUT_HOST_DEVICE void publish_count(int row_tiles) const { *counters = {row_tiles}; }

  uint32_t* claims(int gemm) const {
    return counters != nullptr ? &counters->claims[gemm] : nullptr;
  }
};

/// Tile `index` of ceil(rows / width). Tiles are as even as wgmma's widths allow: 170 rows become
/// 96 and 74, not 160 and 10, because a narrow tile costs nearly as many weight loads as a wide
/// one.
TURNOUT_HOST_DEVICE constexpr RowTile cut_row_tile(int expert, int first_row, int rows,
                                                   const TileTable& table, int index) {
  const int tiles = ceil_div(rows, table.width);
  const int unit = table.unit;
  const int units = ceil_div(rows, unit);
  const int share = units / tiles;
  const int extra = units % tiles;
  const int begin = (index * share + (index < extra ? index : extra)) * unit;
  const int size = (share + (index < extra ? 1 : 0)) * unit;
  return {expert, first_row + begin, size < rows - begin ? size : rows - begin};
}

/// The most tiles that any routing can need.
constexpr int64_t most_row_tiles(int64_t rows, int64_t experts, int64_t width) {
  const int64_t hit = experts < rows ? experts : rows;
  return hit + (rows - hit) / width;
}

}  // namespace turnout::cuda
