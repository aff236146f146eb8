// The tile scheduler, which shares a grouped GEMM among threads. A tile is one block of an expert's
// rows times one panel, or a few panels of a strided weight. It covers all inputs, so there is no
// split-K, and results do not depend on the number of threads.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "core/portable.h"
#include "cpu/kernels.h"

namespace turnout::cpu {

struct Block {
  int32_t expert = 0;
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t finished_panels = 0;  ///< For the driver's use.
  int64_t cost_before = 0;      ///< The summed `cost` of the earlier blocks.

  /// The time of one tile, in rows. Reading a panel takes about as long as multiplying six rows.
  int64_t cost() const { return std::max(rows, 6); }
};

/// A block's staged rows should stay in L2 while the panels stream past.
inline int block_rows_of(const Gemm& gemm) {
  constexpr int64_t cached_bytes = 448 * 1024;
  const bool fits = gemm.row_bytes * largest_block_rows <= cached_bytes;
  return fits ? largest_block_rows : largest_block_rows / 2;
}

inline int64_t most_blocks(int64_t rows, int64_t experts) {
  return std::min(rows, experts) + rows / (largest_block_rows / 2);
}

/// Neighbouring panels of one block: a tile, or all that one thread has claimed.
struct TileRange {
  Block* block = nullptr;  ///< Null for no tile.
  int64_t panel = 0;
  int64_t panels = 0;

  /// The first tile of a claim. A wide one has all the panels whose accumulators fit.
  TileRange first_tile(bool is_wide) const {
    if (!is_wide) return {block, panel, 1};
    const int fitting = largest_strided_rows / StridedTile::padded_rows(block->rows);
    return {block, panel, std::min<int64_t>(panels, fitting)};
  }
};

/// Tiles are handed out in sweeps. A sweep covers the same range of panels for every block.
struct Sweeps {
  int64_t first_panels = 0;  ///< Of the first sweep.
  int64_t later_panels = 1;  ///< Of each later one, but the last may have fewer.
  int64_t all_panels = first_panels;
};

class Scheduler {
 public:
  /// `blocks` has room for `most_blocks`.
  Scheduler(Block* blocks, int block_rows, Sweeps sweeps)
      : blocks_(blocks), block_rows_(block_rows), sweeps_(sweeps) {}

  /// Cuts an expert's rows into blocks of nearly equal size. One thread calls it, before any sweep.
  void add(int64_t expert, int64_t first_row, int64_t end_row) {
    for (int64_t left = ceil_div<int64_t>(end_row - first_row, block_rows_); left > 0; --left) {
      const int64_t rows = ceil_div(end_row - first_row, left);
      blocks_[count_] = {static_cast<int32_t>(expert), static_cast<int32_t>(first_row),
                         static_cast<int32_t>(rows), 0, cost_};
      cost_ += blocks_[count_++].cost();
      first_row += rows;
    }
  }

  /// Long claims keep a block's rows in one cache; they shrink so that threads finish a sweep
  /// together.
  TileRange claim() {
    int64_t tile = next_tile_.load(std::memory_order_relaxed);
    while (tile < count_ * sweeps_.all_panels) {
      const auto [first_panel, panels] = sweep_of(tile);
      Block& block = blocks_[(tile - first_panel * count_) / panels];
      const int64_t panel = (tile - first_panel * count_) % panels;
      const int64_t cost_left = (cost_ - block.cost_before) * panels - panel * block.cost();
      const int64_t share = cost_left / (2 * omp_get_num_threads() * block.cost());
      const int64_t taken = std::clamp<int64_t>(share, 1, panels - panel);
      if (next_tile_.compare_exchange_weak(tile, tile + taken, std::memory_order_relaxed)) {
        return {&block, first_panel + panel, taken};
      }
    }
    return {};
  }

  /// Calls `work(range, next)` on tiles until all those before `end_panel`, where a sweep ends, are
  /// taken. `claimed` is the thread's own, and starts as a `claim()`. `next` is what the
  /// thread will do next, perhaps in a later sweep, for it to prefetch.
  template <class Work>
  void work_until(int64_t end_panel, bool has_wide_tiles, TileRange& claimed, const Work& work) {
    while (claimed.block != nullptr && claimed.panel < end_panel) {
      const TileRange range = claimed.first_tile(has_wide_tiles);
      claimed.panel += range.panels;
      claimed.panels -= range.panels;
      if (claimed.panels == 0) claimed = claim();
      work(range, claimed);
    }
  }

 private:
  /// The first panel and the number of panels.
  std::pair<int64_t, int64_t> sweep_of(int64_t tile) const {
    const int64_t later = tile / count_ - sweeps_.first_panels;
    if (later < 0) return {0, sweeps_.first_panels};
    const int64_t first = sweeps_.first_panels + later - later % sweeps_.later_panels;
    return {first, std::min(sweeps_.later_panels, sweeps_.all_panels - first)};
  }

  Block* blocks_;
  int block_rows_;
  Sweeps sweeps_;
  int64_t count_ = 0;
  int64_t cost_ = 0;
  alignas(cache_line) std::atomic<int64_t> next_tile_ = 0;
};

}  // namespace turnout::cpu
