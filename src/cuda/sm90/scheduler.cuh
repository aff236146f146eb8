// Hands out tiles to the CTAs of a persistent GEMM, and to the warps within each.
#pragma once

#include "cuda/gemm/tiles.cuh"
#include "cuda/sm90/params.h"
#include "turnout/tile/ptx/cluster.h"

namespace turnout::cuda::sm90 {

/// One CTA's half of a cluster's tile. Given a single row, both take it, and write the same bits.
TURNOUT_DEVICE Tile half_of(Tile tile, bool second) {
  const int rows = second ? max(tile.rows / 2, min(tile.rows, 1)) : (tile.rows + 1) / 2;
  return {tile.expert, tile.first_row + (second ? tile.rows - rows : 0), rows, tile.channel_tile};
}

/// The tile scheduler, for the thread that loads weights. gemm/tiles.cuh says why it claims tiles.
///
/// A cluster's first CTA claims for both, and sends each number to the second one's inbox. No slot
/// is overwritten early, because the stages that they share keep them fewer than `queued_tiles`
/// apart.
class TileScheduler : public TileQueue {
 public:
  TURNOUT_DEVICE TileScheduler(const GemmParams& params, tile::SharedAddress base,
                               bool clustered = false)
      : TileQueue(base + params.shared.queue),
        params_(params.tiles),
        first_late_tile_(params.first_late_tile),
        awaited_writers_(params.awaited_writers),
        inbox_(base + params.shared.inbox),
        clustered_(clustered) {}

  TURNOUT_DEVICE void initialize(int slot, int readers) const {
    ptx::mbarrier_init(inbox_ + slot * inbox_slot_bytes, 1);
    TileQueue::initialize(slot, readers);
  }

  /// A CTA's first tile is its own index, and needs no claim.
  TURNOUT_DEVICE Tile claim_first() { return publish(blockIdx.x >> cluster_shift()); }

  /// Starts the claim that `claim_next` completes.
  TURNOUT_DEVICE void ask() {
    if (params_.claims == nullptr || is_second()) return;
    claimed_ = claim_tile(params_);
  }

  TURNOUT_DEVICE Tile claim_next() {
    const unsigned before = params_.claims != nullptr ? shared_claim() : number_;
    return publish((gridDim.x >> cluster_shift()) + before);
  }

  /// A whole warp. False after the last tile. Only math warps have written anything.
  TURNOUT_DEVICE bool take(Tile& tile, bool is_math_warp) {
    TileQueue::take(tile);
    if (tile.rows >= 0) return tile.rows != 0;
    if (awaited_writers_ != 0) {
      follow_previous_kernel();
    } else if (is_math_warp) {
      ptx::warp_sync();
      if (ptx::elect_one()) ptx::add_release(&params_.table.counters->early_writers, 1);
    }
    ptx::warp_sync();
    return TileQueue::take(tile);
  }

  /// A whole warp, before it loads an early tile's rows.
  TURNOUT_DEVICE void wait_for_writers() const {
    if (awaited_writers_ == 0) return;
    while (ptx::load_acquire(&params_.table.counters->early_writers) != awaited_writers_)
      ptx::poll_again();
    ptx::fence_proxy_async_global();
    ptx::warp_sync();
  }

 private:
  /// Goes through the queue after a CTA's early tiles.
  static constexpr int end_of_early_tiles = -1;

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
    Tile tile = look_up_tile(params_, number);
    if (number_ < first_late_tile_ && (number >= first_late_tile_ || tile.rows == 0))
      put({0, 0, end_of_early_tiles, 0});
    number_ = number;
    if (clustered_) tile = half_of(tile, is_second());
    put(tile);
    return tile;
  }

  const TileParams& params_;
  const uint32_t& first_late_tile_;
  const uint32_t& awaited_writers_;
  tile::SharedAddress inbox_;
  bool clustered_;
  unsigned messages_ = 0;
  unsigned number_ = 0;
  unsigned claimed_ = 0;
};

}  // namespace turnout::cuda::sm90
