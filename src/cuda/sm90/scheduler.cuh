// Hands out tiles to the CTAs of a persistent GEMM, and to the warps within each.
#pragma once

#include "cuda/common/device.cuh"
#include "cuda/sm90/params.h"
#include "turnout/tile/detail/pipeline_state.h"
#include "turnout/tile/ptx/cluster.h"

namespace turnout::cuda::sm90 {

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
  if (table.tiles != nullptr) row_tiles = min(*table.count, row_tiles);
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

/// One CTA's half of a cluster's tile. Given a single row, both take it, and write the same bits.
TURNOUT_DEVICE Tile half_of(Tile tile, bool second) {
  const int rows = second ? max(tile.rows / 2, min(tile.rows, 1)) : (tile.rows + 1) / 2;
  return {tile.expert, tile.first_row + (second ? tile.rows - rows : 0), rows, tile.channel_tile};
}

/// The tile scheduler. The thread that loads weights claims the CTA's next tile from a global
/// counter, and queues it for the other warps. Claiming in order keeps the CTAs that share an
/// expert's weights close in time; with a fixed share each, they drift apart until L2 no longer
/// serves them.
///
/// A slot of the queue is full once the weight loader has written a tile, and empty once every
/// other working warp has read it.
///
/// A cluster's first CTA claims for both, and sends each number to the second one's inbox. No slot
/// is overwritten early, because the stages that they share keep them fewer than `queued_tiles`
/// apart.
class TileScheduler {
 public:
  TURNOUT_DEVICE TileScheduler(const GemmParams& params, tile::SharedAddress base,
                               bool clustered = false)
      : params_(params.tiles),
        slots_(base + params.shared.queue),
        inbox_(base + params.shared.inbox),
        pipeline_(slots_ + queued_tiles * queued_tile_bytes, queued_tiles),
        clustered_(clustered) {}

  TURNOUT_DEVICE void initialize(int slot, int readers) const {
    ptx::mbarrier_init(inbox_ + slot * inbox_slot_bytes, 1);
    pipeline_.initialize(slot, 1, readers);
  }

  /// The weight loader. A CTA's first tile is its own index, and needs no claim.
  TURNOUT_DEVICE Tile claim_first() { return publish(blockIdx.x >> cluster_shift()); }

  /// Starts the claim that `claim_next` completes.
  TURNOUT_DEVICE void ask() {
    if (params_.claims == nullptr || is_second()) return;
    // The compiler would turn an atomicAdd into code that waits for the result at once.
    claimed_ = atomicInc(reinterpret_cast<unsigned*>(params_.claims), 0x7FFFFFFF);
  }

  TURNOUT_DEVICE Tile claim_next() {
    const unsigned before = params_.claims != nullptr ? shared_claim() : number_;
    return publish((gridDim.x >> cluster_shift()) + before);
  }

  /// Any other warp. False after the CTA's last tile.
  TURNOUT_DEVICE bool take(Tile& tile) {
    pipeline_.wait_until_full();
    // Shuffles tell the compiler that the warp agrees, so the tile may live in uniform registers.
    const Tile own = slot();
    tile = {ptx::shuffle(own.expert, 0), ptx::shuffle(own.first_row, 0), ptx::shuffle(own.rows, 0),
            ptx::shuffle(own.channel_tile, 0)};
    pipeline_.advance();
    pipeline_.release_previous();
    return tile.rows != 0;
  }

 private:
  TURNOUT_DEVICE Tile& slot() const {
    return *ptx::shared_pointer<Tile>(slots_ + pipeline_.stage() * queued_tile_bytes);
  }

  TURNOUT_DEVICE int cluster_shift() const { return clustered_ ? 1 : 0; }
  TURNOUT_DEVICE bool is_second() const { return clustered_ && blockIdx.x % 2 == 1; }

  TURNOUT_DEVICE unsigned shared_claim() {
    if (!clustered_) return claimed_;
    const tile::SharedAddress barrier = inbox_ + messages_ % queued_tiles * inbox_slot_bytes;
    if (is_second()) {
      ptx::mbarrier_arrive_expect(barrier, 4);
      ptx::mbarrier_wait(barrier, messages_ / queued_tiles % 2);
      claimed_ = *ptx::shared_pointer<const uint32_t>(barrier + 8);
    } else {
      ptx::send_to_peer(barrier + 8, claimed_, barrier);
    }
    ++messages_;
    return claimed_;
  }

  TURNOUT_DEVICE Tile publish(unsigned number) {
    number_ = number;
    Tile tile = look_up_tile(params_, number);
    if (clustered_) tile = half_of(tile, is_second());
    pipeline_.wait_until_empty();
    slot() = tile;
    ptx::mbarrier_arrive(pipeline_.full());
    pipeline_.advance();
    return tile;
  }

  const TileParams& params_;
  tile::SharedAddress slots_;
  tile::SharedAddress inbox_;
  PipelineState pipeline_;
  bool clustered_;
  unsigned messages_ = 0;
  unsigned number_ = 0;
  unsigned claimed_ = 0;
};

}  // namespace turnout::cuda::sm90
