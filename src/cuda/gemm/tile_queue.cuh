// Hands out tiles. The warp that loads weights claims the block's next tile and queues it for the
// other warps. Claiming in order keeps the blocks that share an expert's weights close in time;
// with a fixed share each, they drift apart until L2 no longer serves them.
#pragma once

#include "cuda/gemm/params.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/ptx/warp.h"
#include "turnout/tile/ring.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

struct alignas(queued_tile_bytes) Tile {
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

/// One warp's end of the queue. Its ring is full once the weight warp has written a tile, and empty
/// once every other working warp has read it.
class TileQueue {
 public:
  TURNOUT_DEVICE TileQueue(const GemmParams& params, tile::SharedAddress base)
      : params_(params.tiles),
        slots_(base + params.shared.queue),
        ring_(slots_ + queued_tiles * queued_tile_bytes, queued_tiles) {}

  TURNOUT_DEVICE void initialize(int slot, int readers) const {
    ring_.initialize(slot, 1, readers);
  }

  /// The weight warp. A block's first tile is its own number, and needs no claim.
  TURNOUT_DEVICE Tile claim_first() { return publish(blockIdx.x); }

  /// Starts the claim that `claim_next` completes.
  TURNOUT_DEVICE void ask() {
    if (params_.claims == nullptr || threadIdx.x % 32 != 0) return;
    // The compiler would turn an atomicAdd into code that waits for the result at once.
    claimed_ = atomicInc(reinterpret_cast<unsigned*>(params_.claims), 0x7FFFFFFF);
  }

  TURNOUT_DEVICE Tile claim_next() {
    return publish(gridDim.x + (params_.claims != nullptr ? ptx::shuffle(claimed_, 0) : number_));
  }

  /// Any other warp. False past the block's last tile.
  TURNOUT_DEVICE bool take(Tile& tile) {
    ring_.wait_until_full();
    tile = slot();
    // The shuffle tells the compiler that the warp agrees on the width.
    tile.rows = ptx::shuffle(tile.rows, 0);
    ring_.advance();
    ring_.release_previous();
    return tile.rows != 0;
  }

 private:
  TURNOUT_DEVICE Tile& slot() const {
    return *ptx::shared_pointer<Tile>(slots_ + ring_.stage() * queued_tile_bytes);
  }

  TURNOUT_DEVICE Tile publish(unsigned number) {
    number_ = number;
    const Tile tile = look_up_tile(params_, number);
    ring_.wait_until_empty();
    if (ptx::elect_one()) {
      slot() = tile;
      ptx::mbarrier_arrive(ring_.full());
    }
    ring_.advance();
    return tile;
  }

  const TileParams& params_;
  tile::SharedAddress slots_;
  tile::Ring ring_;
  unsigned number_ = 0;
  unsigned claimed_ = 0;
};

}  // namespace turnout::cuda
