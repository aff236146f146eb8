// The warps that fill the ring: one for weights, and one or three for tokens. They are apart so
// that weights can stream while the tokens still wait for the previous kernel.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/gemm/tile_walker.cuh"
#include "turnout/tile/global_tile.h"
#include "turnout/tile/ptx/copy.h"
#include "turnout/tile/ptx/warp.h"
#include "turnout/tile/ring.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

/// Whether every token thread copies, and so arrives, at each stage.
template <class Policy>
TURNOUT_DEVICE bool threads_copy_tokens(const GemmParams& params) {
  return Policy::has_block_scales || params.tokens.gather != nullptr;
}

template <class Policy, class Schedule>
TURNOUT_DEVICE int loader_arrivals(const GemmParams& params) {
  return 1 + (params.tokens.gather == nullptr ? 1 : 0) +
         (threads_copy_tokens<Policy>(params) ? Schedule::token_warps * tile::warp_threads : 0);
}

template <class Schedule>
TURNOUT_DEVICE void load_weights(const GemmParams& params, tile::SharedAddress base,
                                 tile::Ring ring) {
  const WeightLayout& layout = params.weights.layout;
  const int tile_panels = params.warpgroups * Schedule::panels;
  const int64_t panel_bytes = layout.block_at(0, 1, 0);
  TileWalker walker(params.tiles);
  for (Tile tile; walker.next(tile);) {
    const int first_panel = tile.channel_tile * tile_panels;
    // Math warps multiply whatever lies in the place of a missing panel, and store none of it.
    const int panels = min(tile_panels, layout.panels - first_panel);
    const uint8_t* source = params.weights.data + layout.block_at(tile.expert, first_panel, 0);
    for (int block = 0; block < layout.blocks; ++block, source += layout.block.bytes) {
      ring.wait_until_empty();
      if (ptx::elect_one()) {
        ptx::mbarrier_arrive_expect(ring.full(), panels * layout.block.bytes);
        const tile::SharedAddress stage = base + params.shared.weights.at(ring.stage());
#pragma unroll 1
        for (int panel = 0; panel < panels; ++panel) {
          ptx::bulk_copy(stage + panel * params.shared.panel_stride, source + panel * panel_bytes,
                         layout.block.bytes, ring.full(), params.weights.eviction);
        }
      }
      ring.advance();
    }
  }
}

/// One warp's share of a tile's rows. Tensor copies cannot gather, so the warp copies four rows a
/// pass, 16 bytes a lane. Each lane holds two source rows and the passes shuffle them out: a
/// register for each pass would not fit in a loader's budget.
template <class Policy, class Schedule>
class TokenRows {
 public:
  TURNOUT_DEVICE TokenRows(const GemmParams& params, const Tile& tile, int warp, int lane)
      : params_(params), warp_(warp), lane_(lane), rows_(tile.rows) {
    const int32_t* gather = params.tokens.gather;
#pragma unroll
    for (int held = 0; held < held_rows; ++held) {
      const int row = tile.first_row + min(held_row(held), rows_ - 1);
      source_[held] = gather != nullptr ? gather[row] : row;
    }
  }

  TURNOUT_DEVICE void gather(tile::SharedAddress stage, int block) const {
    using Slab = tile::SwizzledTile<typename Policy::Element>;
    const int byte = lane_ % 8 * 16;
#pragma unroll
    for (int held = 0; held < held_rows; ++held) {
#pragma unroll 2
      for (int pass = 0; pass < 8; ++pass) {
        const int first = pass_row(held * 8 + pass);
        if (first >= rows_) return;
        const int source = ptx::shuffle(source_[held], pass * 4 + lane_ / 8);
        const tile::SharedAddress to = stage + Slab::offset(first + lane_ / 8, byte);
#pragma unroll
        for (int slab = 0; slab < Policy::slabs; ++slab) {
          tile::thread::load_piece(to + slab * params_.shared.slab_stride, params_.tokens.rows,
                                   source,
                                   (block * Policy::slabs + slab) * tile::slab_bytes + byte);
        }
      }
    }
  }

  TURNOUT_DEVICE void copy_scales(tile::SharedAddress to, int block) const {
#pragma unroll
    for (int held = 0; held < held_rows; ++held) {
      if (held_row(held) >= rows_) return;
      ptx::cp_async_4(to + held_row(held) * 4,
                      &params_.tokens.scales.template at<float>(source_[held], block));
    }
  }

 private:
  static constexpr int held_rows = ceil_div(Schedule::max_width, Schedule::token_warps * 32);

  TURNOUT_DEVICE int pass_row(int pass) const { return (pass * Schedule::token_warps + warp_) * 4; }
  TURNOUT_DEVICE int held_row(int held) const { return pass_row(held * 8 + lane_ / 4) + lane_ % 4; }

  const GemmParams& params_;
  int warp_;
  int lane_;
  int rows_;
  int source_[held_rows];
};

/// One thread. Rows past the tile's last belong to columns that are never stored.
template <class Policy>
TURNOUT_DEVICE void copy_token_boxes(const GemmParams& params, const Tile& tile, int boxes,
                                     int block, tile::SharedAddress stage,
                                     tile::SharedAddress full) {
  const int box_rows = params.tokens.box_rows;
  ptx::mbarrier_arrive_expect(full, boxes * box_rows * Policy::slabs * tile::slab_bytes);
#pragma unroll 1
  for (int row = 0; row < tile.rows; row += box_rows) {
#pragma unroll
    for (int slab = 0; slab < Policy::slabs; ++slab) {
      const tile::SwizzledTile<typename Policy::Element> to{stage +
                                                            slab * params.shared.slab_stride};
      tile::thread::load_box(to, row, params.token_map, tile.first_row + row,
                             (block * Policy::slabs + slab) * tile::slab_bytes, full);
    }
  }
}

template <class Policy, class Schedule>
TURNOUT_DEVICE void load_tokens(const GemmParams& params, tile::SharedAddress base, tile::Ring ring,
                                int warp, int lane) {
  const bool threads_copy = threads_copy_tokens<Policy>(params);
  if (!threads_copy && warp != 0) return;
  TileWalker walker(params.tiles);
  for (Tile tile; walker.next(tile);) {
    const TokenRows<Policy, Schedule> rows(params, tile, warp, lane);
    const int boxes = ceil_div(tile.rows, params.tokens.box_rows);
    for (int block = 0; block < params.weights.layout.blocks; ++block) {
      ring.wait_until_empty();
      const tile::SharedAddress stage = base + params.shared.tokens.at(ring.stage());
      if (params.tokens.gather != nullptr) {
        rows.gather(stage, block);
      } else if (warp == 0 && ptx::elect_one()) {
        copy_token_boxes<Policy>(params, tile, boxes, block, stage, ring.full());
      }
      if constexpr (Policy::has_block_scales) {
        rows.copy_scales(base + params.shared.block_scales.at(ring.stage()), block);
      }
      if (threads_copy) ptx::cp_async_arrive(ring.full());
      ring.advance();
    }
  }
  ptx::cp_async_wait_all();  // A thread must outlive its copies.
}

}  // namespace turnout::cuda
