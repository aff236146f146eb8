// The tiles of a persistent GEMM, and the copies of their tokens.
#pragma once

#include "cuda/common/device.cuh"
#include "cuda/gemm/params.h"
#include "turnout/tile/detail/pipeline_state.h"

namespace turnout::cuda {

using tile::detail::PipelineState;

struct alignas(queued_tile_bytes) Tile {
  int expert;
  int first_row;
  int rows;
  int channel_tile;
};

/// Tile `number` of the whole GEMM, with no rows if there is none.
TURNOUT_DEVICE Tile look_up_tile(const TileParams& params, unsigned number) {
  const TileTable table = params.table;
  int row_tiles = params.most_row_tiles;
  if (table.tiles != nullptr) row_tiles = min(table.counters->row_tiles, row_tiles);
  const unsigned group_tiles = params.swizzle_group * params.channel_tiles;
  int index = static_cast<int>(number / group_tiles) * params.swizzle_group;
  unsigned channel_tile = number % group_tiles;
  // With swizzle groups of one, the table's entry loads without waiting for its count.
  if (params.swizzle_group > 1) {
    const unsigned swizzle_group = max(min(params.swizzle_group, row_tiles - index), 1);
    index += static_cast<int>(channel_tile % swizzle_group);
    channel_tile /= swizzle_group;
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

/// One thread. Gives the CTA's next tile, counted from the end of the grid's first ones. Claiming
/// in order keeps the CTAs that share an expert's weights close in time; with a fixed share each,
/// they drift apart until L2 no longer serves them.
TURNOUT_DEVICE unsigned claim_tile(const TileParams& params) {
  // The compiler would turn an atomicAdd into code that waits for the result at once.
  return atomicInc(params.claims, 0x7FFFFFFF);
}

/// Takes a CTA's tiles from the thread that claims them to the warps that work on them. A slot is
/// full once that thread has written a tile, and empty once each of those warps has read it.
class TileQueue {
 public:
  /// The slots' barriers follow them.
  TURNOUT_DEVICE explicit TileQueue(tile::SharedAddress slots)
      : slots_(slots), pipeline_(slots + queued_tiles * queued_tile_bytes, queued_tiles) {}

  TURNOUT_DEVICE void initialize(int slot, int readers) const {
    pipeline_.initialize(slot, 1, readers);
  }

  TURNOUT_DEVICE void put(const Tile& tile) {
    pipeline_.wait_until_empty();
    slot() = tile;
    ptx::mbarrier_arrive(pipeline_.full());
    pipeline_.advance();
  }

  /// The rest is for a whole warp. After the CTA's last tile comes one with no rows.
  TURNOUT_DEVICE Tile wait() const {
    pipeline_.wait_until_full();
    return front();
  }

  /// From `wait` until `pop`.
  TURNOUT_DEVICE Tile front() const {
    // Shuffles tell the compiler that the warp agrees, so the tile may live in uniform registers.
    const Tile own = slot();
    return {ptx::shuffle(own.expert, 0), ptx::shuffle(own.first_row, 0), ptx::shuffle(own.rows, 0),
            ptx::shuffle(own.channel_tile, 0)};
  }

  TURNOUT_DEVICE void pop() {
    pipeline_.advance();
    pipeline_.release_previous();
  }

  /// False after the last tile.
  TURNOUT_DEVICE bool take(Tile& tile) {
    tile = wait();
    pop();
    return tile.rows != 0;
  }

 private:
  TURNOUT_DEVICE Tile& slot() const {
    return *ptx::shared_pointer<Tile>(slots_ + pipeline_.stage() * queued_tile_bytes);
  }

  tile::SharedAddress slots_;
  PipelineState pipeline_;
};

/// Starts a copy of one of `EpilogueParams::row_offsets`. The main loop hides its latency.
TURNOUT_DEVICE void load_row_offset(tile::SharedAddress to, const int64_t* from) {
  const auto* words = reinterpret_cast<const int32_t*>(from);
  ptx::cp_async_4(to, words);
  ptx::cp_async_4(to + 4, words + 1);
}

/// Starts a copy of the 16 bytes at `byte + further` of any row, by cp.async.
/// `Whole` promises that all lie within the row; copies that differ
/// only in a constant `further` then share their address arithmetic.
template <bool Whole>
TURNOUT_DEVICE void load_piece(tile::SharedAddress to, const GlobalRows& from, int row, int byte,
                               int further = 0) {
  const int present = Whole ? 16 : min(max(from.row_bytes - byte - further, 0), 16);
  const uint8_t* start = from.data + (present > 0 ? byte : -further);
  const uint64_t distance =
      uint64_t{static_cast<uint32_t>(row)} * static_cast<uint32_t>(from.stride_bytes);
  ptx::cp_async_16(to, start + distance + further, present);
}

}  // namespace turnout::cuda
