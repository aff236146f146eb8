// The tile scheduler, which shares a grouped GEMM among threads. A tile is one block of an expert's
// rows times one panel, or a few panels of a strided weight. It covers all inputs, so there is no
// split-K, and results do not depend on the number of threads.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "core/portable.h"
#include "cpu/kernels.h"
#include "cpu/numa.h"

namespace turnout::cpu {

struct Block {
  int32_t expert = 0;
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t finished_panels = 0;  ///< For the driver's use.
  int64_t cost_before = 0;      ///< The summed `cost` of its queue's earlier blocks.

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

  /// Of the sweep that starts at panel `first`.
  int64_t panels_from(int64_t first) const {
    return first == 0 ? first_panels : std::min(later_panels, all_panels - first);
  }
  int64_t start_of(int64_t panel) const {
    return panel < first_panels ? 0 : panel - (panel - first_panels) % later_panels;
  }
};

/// The blocks whose experts lie on one NUMA node.
class alignas(cache_line) TileQueue {
 public:
  /// `block` follows the one that was added last.
  void add(Block& block) {
    if (count_++ == 0) blocks_ = &block;
    block.cost_before = cost_;
    cost_ += block.cost();
  }

  /// From the sweep of `panels` panels from `first` on, once the earlier ones are taken. Long
  /// claims keep a block's rows in one cache; they shrink so that threads finish a sweep together.
  TileRange claim(int64_t first, int64_t panels) {
    int64_t tile = next_tile_.load(std::memory_order_relaxed);
    while (tile < count_ * (first + panels)) {
      Block& block = blocks_[(tile - first * count_) / panels];
      const int64_t panel = (tile - first * count_) % panels;
      const int64_t cost_left = (cost_ - block.cost_before) * panels - panel * block.cost();
      const int64_t share = cost_left / (2 * omp_get_num_threads() * block.cost());
      const int64_t taken = std::clamp<int64_t>(share, 1, panels - panel);
      if (next_tile_.compare_exchange_weak(tile, tile + taken, std::memory_order_relaxed)) {
        return {&block, first + panel, taken};
      }
    }
    return {};
  }

 private:
  Block* blocks_ = nullptr;
  int64_t count_ = 0;
  int64_t cost_ = 0;
  std::atomic<int64_t> next_tile_ = 0;
};

/// The tiles of experts that were read ahead are dealt out to the threads in turn, so that each
/// multiplies what its own cache holds. They are counted through those experts, and through all
/// sweeps within each. This is the calling thread's first one from `tile` on.
inline int64_t first_dealt_tile(int64_t tile) {
  const int team = omp_get_num_threads();
  return tile + (omp_get_thread_num() + team - tile % team) % team;
}

class Scheduler {
 public:
  /// `blocks` has room for `most_blocks`. See cpu/read_ahead.h for `read_ahead`.
  Scheduler(Block* blocks, int64_t experts, int block_rows, Sweeps sweeps,
            std::span<const int32_t> read_ahead = {})
      : next_block_(blocks),
        experts_(experts),
        block_rows_(block_rows),
        sweeps_(sweeps),
        read_ahead_(read_ahead.first(std::min(read_ahead.size(), most_dealt))) {}

  /// Cuts an expert's rows into blocks of nearly equal size. One thread calls it, for the experts
  /// in their order, before any sweep.
  void add(int64_t expert, int64_t first_row, int64_t end_row) {
    const auto place = std::ranges::find(read_ahead_, expert);
    for (int64_t left = ceil_div<int64_t>(end_row - first_row, block_rows_); left > 0; --left) {
      const int64_t rows = ceil_div(end_row - first_row, left);
      const Block block = {static_cast<int32_t>(expert), static_cast<int32_t>(first_row),
                           static_cast<int32_t>(rows)};
      if (left == 1 && place != read_ahead_.end()) {
        dealt_[place - read_ahead_.begin()] = block;
      } else {
        queues_[nodes_.of_expert(expert, experts_)].add(*next_block_++ = block);
      }
      first_row += rows;
    }
  }

  /// Of a sweep, a thread takes the tiles that are dealt to it, then those on its own node, and
  /// then helps the others. So no sweep starts before all tiles of the earlier ones have a thread.
  /// `last` is the thread's previous tile.
  TileRange claim(TileRange last = {}) {
    const int own = nodes_.of_thread();
    for (int64_t first = sweeps_.start_of(last.panel); first < sweeps_.all_panels; last = {}) {
      const int64_t panels = sweeps_.panels_from(first);
      TileRange range = next_dealt(last, first, first + panels);
      for (int i = 0; i < nodes_.count() && range.block == nullptr; ++i) {
        range = queues_[(own + i) % nodes_.count()].claim(first, panels);
      }
      if (range.block != nullptr) return range;
      first += panels;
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
      if (claimed.panels == 0) claimed = claim(range);
      work(range, claimed);
    }
  }

 private:
  static constexpr size_t most_dealt = 8;

  /// Among panels `first` to `end`, where `last` is too unless it is null.
  TileRange next_dealt(TileRange last, int64_t first, int64_t end) {
    bool is_past_last = last.block == nullptr;
    for (int64_t place = 0; place < std::ssize(read_ahead_); ++place) {
      Block* const block = &dealt_[place];
      is_past_last |= block == last.block;
      if (!is_past_last || block->rows == 0) continue;
      const int64_t before = place * sweeps_.all_panels;
      const int64_t from = block == last.block ? last.panel + 1 : first;
      if (const int64_t panel = first_dealt_tile(before + from) - before; panel < end)
        return {block, panel, 1};
    }
    return {};
  }

  Block* next_block_;
  int64_t experts_;
  int block_rows_;
  Sweeps sweeps_;
  std::span<const int32_t> read_ahead_;
  Nodes nodes_;
  alignas(cache_line) Block dealt_[most_dealt];  ///< With no rows, for a wrong guess.
  TileQueue queues_[Nodes::most];
};

}  // namespace turnout::cpu
