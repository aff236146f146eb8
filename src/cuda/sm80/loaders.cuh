// The warps that fill the pipeline by cp.async: some for weights, and some for tokens.
#pragma once

#include "cuda/gemm/tiles.cuh"
#include "cuda/sm80/pipeline.cuh"
#include "cuda/weights/strided.cuh"

namespace turnout::cuda::sm80 {

/// One thread, which finds the CTA's tiles. The first is its own index, and needs no claim.
class TileClaimer {
 public:
  TURNOUT_DEVICE TileClaimer(const GemmParams& params, tile::SharedAddress base)
      : params_(params.tiles), queue_(base + params.shared.queue) {}

  TURNOUT_DEVICE void put_first() { queue_.put(look_up_tile(params_, number_)); }

  /// Starts the claim that `put_next` completes.
  TURNOUT_DEVICE void ask() {
    if (params_.claims != nullptr) number_ = claim_tile(params_);
  }

  TURNOUT_DEVICE void put_next() { queue_.put(look_up_tile(params_, number_ += gridDim.x)); }

 private:
  const TileParams& params_;
  TileQueue queue_;
  unsigned number_ = blockIdx.x;
};

/// A whole warp. `from` is the lane's first 16 bytes.
template <class Policy>
TURNOUT_DEVICE void copy_block(tile::SharedAddress to, const uint8_t* from, int bytes, int lane) {
  constexpr int pass_bytes = tile::warp_threads * 16;
  to += lane * 16;
#pragma unroll
  for (int i = 0; i < Policy::block_code_bytes; i += pass_bytes)
    ptx::cp_async_16(to + i, from + i, 16);
#pragma unroll 1
  for (int i = Policy::block_code_bytes; i + lane * 16 < bytes; i += pass_bytes)
    ptx::cp_async_16(to + i, from + i, 16);
}

/// The warps take a tile's panels in turn, and the first lane of all claims the tiles.
template <class Policy, class Schedule>
TURNOUT_DEVICE void load_weights(const GemmParams& params, tile::SharedAddress base,
                                 Pipeline& pipeline, int warp, int lane) {
  const WeightLayout& layout = params.weights.layout;
  const int tile_panels = params.warpgroups * Schedule::panels;
  const bool claims = warp == 0 && lane == 0;
  // The next tile is claimed late, so that it goes to a CTA that is nearly free, but while the
  // pipeline is still full enough to hide the latency.
  const int claim_at = max(layout.blocks - 2, 0);
  const int ask_at = max(claim_at - 2, 0);
  TileClaimer claimer(params, base);
  if (claims) claimer.put_first();
  TileQueue queue(base + params.shared.queue);
  for (Tile tile; queue.take(tile);) {
    const int first_panel = tile.channel_tile * tile_panels;
    // Math warps multiply whatever lies in the place of a missing panel, and store none of it.
    const int panels = min(tile_panels, layout.panels - first_panel);
    const uint8_t* source = params.weights.data.of(tile.expert, layout) +
                            int64_t{first_panel + warp} * params.panel_bytes + lane * 16;
#pragma unroll 1
    for (int block = 0; block < layout.blocks; ++block, source += layout.block.bytes) {
      if (claims && block == ask_at) claimer.ask();
      ptx::warp_sync();
      pipeline.fill([&](tile::SharedAddress stage) TURNOUT_INLINED {
        const uint8_t* from = source;
#pragma unroll 1
        for (int panel = warp; panel < panels; panel += weight_warps) {
          const tile::SharedAddress to = stage + params.shared.weights.at(panel);
          if constexpr (Policy::is_strided) {
            gather_strided_block<Policy>(to, params.weight_tensors, layout.gate, tile.expert,
                                         first_panel + panel, block, lane);
          } else {
            copy_block<Policy>(to, from, layout.block.bytes, lane);
            from += weight_warps * params.panel_bytes;
          }
        }
      });
      if (claims && block == claim_at) claimer.put_next();
    }
  }
}

/// One thread's copies of a tile's tokens. Eight threads share each token of a pass. A warp issues
/// slowly, so each row's place is looked up once for the tile.
template <class Policy, class Schedule>
class TokenCopier {
 public:
  TURNOUT_DEVICE TokenCopier(const GemmParams& params, const Tile& tile, unsigned thread)
      : params_(params),
        row_(static_cast<int>(thread / row_threads)),
        piece_(static_cast<int>(thread % row_threads)),
        rows_(tile.rows) {
    const int32_t* gather = params.tokens.gather;
    for_passes([&](int pass) TURNOUT_INLINED {
      const int row = tile.first_row + min(row_ + pass * pass_rows, tile.rows - 1);
      sources_[pass] = gather != nullptr ? gather[row] : row;
    });
  }

  TURNOUT_DEVICE void copy(tile::SharedAddress stage, int block) const {
    const tile::SharedAddress to = stage + token_offset<Policy::slabs>(row_, piece_ * 16);
    const int byte = block * token_bytes + piece_ * 16;
    if ((block + 1) * token_bytes <= params_.tokens.rows.row_bytes) {
      GlobalRows from = params_.tokens.rows;
      from.data += byte;
      // Pinning the sum keeps the compiler from adding base, byte and row anew for each copy.
      ptx::pin(from.data);
      copy_rows<true>(to, from, 0);
    } else {
      copy_rows<false>(to, params_.tokens.rows, byte);
    }
    if (piece_ < token_groups<Policy>) copy_scales(stage, block);
  }

 private:
  static constexpr int row_threads = tile::slab_bytes / 16;
  static constexpr int pass_rows = token_warps * tile::warp_threads / row_threads;
  static constexpr int passes = Schedule::max_width / pass_rows;
  static constexpr int token_bytes = Policy::slabs * tile::slab_bytes;
  static_assert(Schedule::min_width % pass_rows == 0);

  template <class Function>
  TURNOUT_DEVICE void for_passes(Function function) const {
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      if (pass * pass_rows % Schedule::min_width == 0 && pass * pass_rows >= rows_) break;
      function(pass);
    }
  }

  template <bool Whole>
  TURNOUT_DEVICE void copy_rows(tile::SharedAddress to, const GlobalRows& from, int byte) const {
    for_passes([&](int pass) TURNOUT_INLINED {
#pragma unroll
      for (int slab = 0; slab < token_bytes; slab += tile::slab_bytes)
        load_piece<Whole>(to + pass * pass_rows * token_bytes + slab, from, sources_[pass], byte,
                          slab);
    });
  }

  TURNOUT_DEVICE void copy_scales(tile::SharedAddress stage, int block) const {
    // Inputs past the end are zeros, so any finite scale serves them.
    const int group = min(block * token_groups<Policy> + piece_, params_.last_scale);
    const tile::SharedAddress to = stage + params_.shared.scales.at(piece_) + row_ * 4;
    for_passes([&](int pass) TURNOUT_INLINED {
      ptx::cp_async_4(to + pass * pass_rows * 4,
                      &params_.tokens.scales.template at<float>(sources_[pass], group));
    });
  }

  const GemmParams& params_;
  int row_;
  int piece_;
  int rows_;
  int sources_[passes] = {};
};

template <class Policy, class Schedule>
TURNOUT_DEVICE void load_tokens(const GemmParams& params, tile::SharedAddress base,
                                Pipeline& pipeline, int thread) {
  TileQueue queue(base + params.shared.queue);
  for (Tile tile; queue.take(tile);) {
    const TokenCopier<Policy, Schedule> tokens(params, tile, thread);
#pragma unroll 1
    for (int block = 0; block < params.weights.layout.blocks; ++block) {
      pipeline.fill([&](tile::SharedAddress stage) TURNOUT_INLINED { tokens.copy(stage, block); });
    }
  }
}

}  // namespace turnout::cuda::sm80
