// The warps that fill the pipeline: one for weights, and one or three for tokens. They are apart so
// that weights can stream while the tokens still wait for the previous kernel.
#pragma once

#include "cuda/sm90/params.h"
#include "cuda/sm90/scheduler.cuh"
#include "cuda/weights/strided.cuh"
#include "turnout/tile/detail/pipeline_state.h"
#include "turnout/tile/ptx/cluster.h"

namespace turnout::cuda::sm90 {

/// Whether every token thread copies, and so arrives, at each stage.
template <class Policy>
TURNOUT_DEVICE bool threads_copy_tokens(const GemmParams& params) {
  return (Policy::has_block_scales && !params.bulk_scales) || params.tokens.gather != nullptr;
}

template <class Policy, class Schedule>
TURNOUT_DEVICE int loader_arrivals(const GemmParams& params) {
  return 1 + (params.tokens.gather == nullptr ? 1 : 0) +
         (threads_copy_tokens<Policy>(params) ? Schedule::token_warps * tile::warp_threads : 0);
}

/// The one thread that loads weights, by TMA. It issues an instruction about every four cycles, and
/// a lone panel of 4-bit weights needs a block every 300, so addresses are computed once for each
/// tile.
template <class Policy, class Schedule>
TURNOUT_DEVICE void load_weights(const GemmParams& params, tile::SharedAddress base,
                                 PipelineState pipeline, bool clustered) {
  const WeightLayout& layout = params.weights.layout;
  const int tile_panels = params.warpgroups * Schedule::panels;
  // Unswapped tiles take panels in twos, without the first one's scales between them.
  constexpr bool twins = tile::same_type<Schedule, Unswapped>;
  const int scale_bytes = layout.block.bytes - code_bytes;
  const int first_own = clustered ? static_cast<int>(blockIdx.x % 2) : 0;
  const int own_step = clustered ? 2 : 1;
  const int64_t panel_step_bytes = layout.block_at(0, own_step, 0);
  // The next tile is claimed late, so that it goes to a CTA that is nearly free, but while the
  // pipeline is still full enough to hide the atomic's latency.
  const int claim_at = min(max(layout.blocks - 2, params.shared.stages), layout.blocks);
  const int ask_at = max(claim_at - 3, 0);
  TileScheduler scheduler(params, base, clustered);
  for (Tile tile = scheduler.claim_first(); tile.rows != 0;) {
    const int first_panel = tile.channel_tile * tile_panels;
    // Math warps multiply whatever lies in the place of a missing panel, and store none of it.
    const int panels = min(tile_panels, layout.panels - first_panel);
    const int stage_bytes = panels * layout.block.bytes - (twins ? panels / 2 : 0) * scale_bytes;
    const uint8_t* source = params.weights.data.of(tile.expert, layout) +
                            layout.block_at(0, first_panel + first_own, 0);
    const int expert = tile.expert;
    int block = 0;
    const auto load_blocks = [&](int count) TURNOUT_INLINED {
#pragma unroll 1
      for (; count > 0; --count, ++block, source += layout.block.bytes, pipeline.advance()) {
        const tile::SharedAddress stage = base + params.shared.weights.at(pipeline.stage());
        pipeline.wait_until_empty();
        ptx::mbarrier_arrive_expect(pipeline.full(), stage_bytes);
        const uint8_t* from = source;
#pragma unroll 1
        for (int panel = first_own; panel < panels; panel += own_step, from += panel_step_bytes) {
          const tile::SharedAddress to =
              stage + (twins ? panel / 2 * 2 * params.shared.panel_stride + panel % 2 * code_bytes
                             : panel * params.shared.panel_stride);
          const int bytes =
              twins && panel % 2 == 0 && panel + 1 < panels ? code_bytes : layout.block.bytes;
          if constexpr (Policy::is_strided) {
            copy_strided_block<Policy>(to, params.weight_maps, layout.gate, expert,
                                       first_panel + panel, block, pipeline.full(),
                                       params.eviction);
          } else if (clustered) {
            ptx::tma_multicast(to, from, bytes, pipeline.full(), params.eviction);
          } else {
            ptx::tma_load_bulk(to, from, bytes, pipeline.full(), params.eviction);
          }
        }
      }
    };
    load_blocks(ask_at);
    scheduler.ask();
    load_blocks(claim_at - ask_at);
    tile = scheduler.claim_next();
    load_blocks(layout.blocks - claim_at);
  }
  // A CTA must not exit while its peer in the cluster can still arrive on its barriers.
#pragma unroll 1
  for (int stage = 0; clustered && stage < params.shared.stages; ++stage, pipeline.advance())
    pipeline.wait_until_empty();
}

/// Gathers one warp's share of a tile's rows: every `token_warps`-th group of eight. TMA cannot
/// gather, so each lane copies 16 bytes of two rows of a group with cp.async. A warp issues slowly,
/// so addresses are computed once for each tile, which leaves about one instruction beside each
/// copy.
template <class Policy, class Schedule>
class RowGatherer {
 public:
  TURNOUT_DEVICE RowGatherer(const GemmParams& params, const Tile& tile, int warp, int lane)
      : params_(params), rows_(tile.rows - warp * 8), byte_(lane % 8 * 16) {
    const int row = warp * 8 + lane / 8;
    offset_ = SwizzledTile<void>::offset(row, byte_);
#pragma unroll
    for (int i = 0; i < groups * 2; ++i) {
      if (i % 2 == 0 && i / 2 * group_step >= rows_) break;
      const int wanted = row + i / 2 * group_step + i % 2 * 4;
      sources_[i] = params.tokens.gather[tile.first_row + min(wanted, tile.rows - 1)];
    }
  }

  TURNOUT_DEVICE void copy(tile::SharedAddress stage, int block) const {
    const int byte = block * Policy::slabs * tile::slab_bytes;
    if (byte + Policy::slabs * tile::slab_bytes <= params_.tokens.rows.row_bytes) {
      copy_rows<true>(stage + offset_, byte + byte_);
    } else {
      copy_rows<false>(stage + offset_, byte + byte_);
    }
  }

 private:
  static constexpr int group_step = Schedule::token_warps * 8;
  static constexpr int groups = ceil_div(Schedule::max_width, group_step);

  template <bool Whole>
  TURNOUT_DEVICE void copy_rows(tile::SharedAddress first, int byte) const {
    GlobalRows from = params_.tokens.rows;
    if constexpr (Whole) {
      from.data += byte;
      byte = 0;
      // Pinning the sum keeps the compiler from adding base, byte and row anew for each copy.
      ptx::pin(from.data);
    }
    // Four rows down, the swizzle differs in one bit.
    const tile::SharedAddress halves[2] = {first, (first ^ 64) + 4 * tile::slab_bytes};
#pragma unroll
    for (int i = 0; i < groups * 2; ++i) {
      if (i % 2 == 0 && i / 2 * group_step >= rows_) break;
#pragma unroll
      for (int slab = 0; slab < Policy::slabs; ++slab) {
        load_piece<Whole>(halves[i % 2] + slab * params_.shared.slab_stride +
                              i / 2 * group_step * tile::slab_bytes,
                          from, sources_[i], byte, slab * tile::slab_bytes);
      }
    }
  }

  const GemmParams& params_;
  int rows_;  ///< From this warp's first on.
  int byte_;
  int offset_;
  int sources_[groups * 2] = {};
};

/// The scales that tokens have for each block, if they do. A thread copies those of a few tokens.
template <class Policy, class Schedule>
class BlockScaleCopier {
 public:
  TURNOUT_DEVICE BlockScaleCopier(const GemmParams& params, const Tile& tile, int thread)
      : params_(params), thread_(thread) {
    const int32_t* gather = params.tokens.gather;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      const int row = thread + i * threads;
      sources_[i] = row >= tile.rows
                        ? -1
                        : (gather != nullptr ? gather[tile.first_row + row] : tile.first_row + row);
    }
  }

  TURNOUT_DEVICE void copy(tile::SharedAddress to, int block) const {
#pragma unroll
    for (int i = 0; i < held; ++i) {
      if (!Policy::has_block_scales || sources_[i] < 0) return;
      ptx::cp_async_4(to + (thread_ + i * threads) * 4,
                      &params_.tokens.scales.template at<float>(sources_[i], block));
    }
  }

 private:
  static constexpr int threads = Schedule::token_warps * tile::warp_threads;
  static constexpr int held = ceil_div(Schedule::max_width, threads);

  const GemmParams& params_;
  int thread_;
  int sources_[held];
};

/// One thread. Rows past the tile's last belong to columns that are never stored.
template <class Policy>
TURNOUT_DEVICE void copy_token_boxes(const GemmParams& params, const Tile& tile, int block,
                                     tile::SharedAddress stage, tile::SharedAddress scales,
                                     tile::SharedAddress full) {
  const int box_rows = params.box_rows;
  const int rows = (tile.rows + box_rows - 1) & -box_rows;
  if (Policy::has_block_scales && params.bulk_scales) {
    const int first = tile.first_row & -4;
    const int bytes = (tile.first_row + tile.rows - first + 3) / 4 * 16;
    ptx::expect_copied_bytes(full, bytes);
    ptx::tma_load_bulk(scales, &params.tokens.scales.template at<float>(first, block), bytes, full,
                       tile::Eviction::normal);
  }
  ptx::mbarrier_arrive_expect(full, rows * Policy::slabs * tile::slab_bytes);
#pragma unroll 1
  for (int row = 0; row < tile.rows; row += box_rows) {
#pragma unroll
    for (int slab = 0; slab < Policy::slabs; ++slab) {
      ptx::tma_load_2d(stage + slab * params.shared.slab_stride + row * tile::slab_bytes,
                       &params.token_map, (block * Policy::slabs + slab) * tile::slab_bytes,
                       tile.first_row + row, full);
    }
  }
}

template <class Policy, class Schedule>
TURNOUT_DEVICE void load_tokens(const GemmParams& params, tile::SharedAddress base,
                                PipelineState pipeline, int warp, int lane) {
  const bool threads_copy = threads_copy_tokens<Policy>(params);
  if (!threads_copy && warp != 0) return;
  TileScheduler scheduler(params, base);
  scheduler.wait_for_writers();
  for (Tile tile; scheduler.take(tile, false);) {
    // Without this pin, the compiler holds each row's offset in a register across all tiles.
    ptx::pin(lane);
    const BlockScaleCopier<Policy, Schedule> scales(params, tile, warp * tile::warp_threads + lane);
    const auto fill_stages = [&](auto copy_rows) TURNOUT_INLINED {
#pragma unroll 1
      for (int block = 0; block < params.weights.layout.blocks; ++block) {
        pipeline.wait_until_empty();
        copy_rows(base + params.shared.tokens.at(pipeline.stage()), block);
        if (threads_copy) {
          scales.copy(base + params.shared.block_scales.at(pipeline.stage()), block);
          ptx::cp_async_arrive(pipeline.full());
        }
        pipeline.advance();
      }
    };
    if (params.tokens.gather != nullptr) {
      const RowGatherer<Policy, Schedule> rows(params, tile, warp, lane);
      fill_stages([&](tile::SharedAddress stage, int block)
                      TURNOUT_INLINED { rows.copy(stage, block); });
    } else {
      fill_stages([&](tile::SharedAddress stage, int block) TURNOUT_INLINED {
        if (warp == 0 && ptx::elect_one())
          copy_token_boxes<Policy>(params, tile, block, stage,
                                   base + params.shared.block_scales.at(pipeline.stage()),
                                   pipeline.full());
      });
    }
  }
  ptx::cp_async_wait_all();  // A thread must outlive its copies.
}

}  // namespace turnout::cuda::sm90
