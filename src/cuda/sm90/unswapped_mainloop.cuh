// The main loop of large FP8 tiles with block scales, with tokens on wgmma's 64-row side.
//
// FP8 sums are added to FP32 totals after every block. While wgmma runs, the registers have room
// for about one other instruction in four cycles, which those additions fill. With swapped operands
// each also needs its own product of two scales; here a thread has two tokens, and so four
// products. The sums are those of promoted_loops.cuh, bit for bit.
#pragma once

#include "cuda/sm90/schedule.h"
#include "cuda/sm90/stages.cuh"
#include "cuda/weights/panel_tile.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/register_tile.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::cuda {

/// Two panels lie back to back, as one operand. They share a pair of scales, which follows them.
inline constexpr int twin_rows = 2 * panel_rows;
using TwinSums = tile::SumTile<float, twin_rows>;

template <class Policy>
class UnswappedMainloop {
 public:
  using Totals = TwinSums[Unswapped::tile_panels / 2];

  TURNOUT_DEVICE UnswappedMainloop(const GemmParams& params, tile::SharedAddress base,
                                   Stages<Policy, Unswapped>& stages, int warp)
      : params_(params),
        base_(base),
        stages_(stages),
        warpgroup_(warp / 4),
        token_(warp * 16 + static_cast<int>(threadIdx.x % tile::warp_threads / 4)) {}

  /// Adds to the totals of the first `panels`. An odd one's twin gets garbage.
  template <int Twins = 1>
  TURNOUT_DEVICE void run(Totals& totals, int first_row, int panels) {
    if constexpr (Twins == 1) {
      if (panels > 2) return run<2>(totals, first_row, panels);
    }
    scales_ = base_ + (token_ + (params_.tokens.bulk_scales ? first_row & 3 : 0)) * 4;
    TwinSums partial = {};
    stages_.wait_for_stage();
    Scales next = read_scales(0, panels);
    // Whatever else a block needs is done while this warpgroup's own wgmma runs. Shared memory is
    // slow then, so scales are read one product ahead.
#pragma unroll 1
    for (int block = params_.weights.layout.blocks; block > 0; --block) {
#pragma unroll
      for (int twin = 0; twin < Twins; ++twin) {
        multiply(partial, twin);
        float scales[4];
        multiply_scales(scales, next);
        if (twin == Twins - 1) {
          stages_.advance();
          if (block > 1) {
            stages_.wait_for_stage();
            next = read_scales(0, panels);
          }
        } else {
          next.channels = read_scales(1, panels).channels;
        }
        ptx::wgmma_wait<0>();
        if (twin == Twins - 1) stages_.release_previous();
        promote(totals[twin], partial, scales);
      }
    }
  }

 private:
  using Element = typename Policy::Element;

  struct Scales {
    tile::FloatPair tokens;
    tile::FloatPair channels;
  };

  TURNOUT_DEVICE int twin_offset(int twin) const {
    return params_.shared.weights.at(stages_.stage()) + twin * 2 * params_.shared.panel_stride;
  }

  TURNOUT_DEVICE void multiply(TwinSums& partial, int twin) const {
    const tile::SwizzledTile<Element> tokens{within_block(base_) +
                                             params_.shared.tokens.at(stages_.stage()) +
                                             warpgroup_ * 64 * tile::slab_bytes};
    const PanelTile<Element> weights{within_block(base_) + twin_offset(twin)};
    tile::pin<twin_rows>(partial);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < tile::slab_steps; ++step) {
      tile::warpgroup::multiply<twin_rows>(partial, tokens.step(step), weights.step(step),
                                           step > 0);
    }
    ptx::wgmma_commit();
  }

  TURNOUT_DEVICE Scales read_scales(int twin, int panels) const {
    const auto* tokens =
        ptx::shared_pointer<const float>(scales_ + params_.shared.block_scales.at(stages_.stage()));
    const int after_codes = twin_offset(twin) + min(panels - 2 * twin, 2) * code_bytes;
    return {{tokens[0], tokens[8]},
            *ptx::shared_pointer<const tile::FloatPair>(base_ + after_codes)};
  }

  /// [gate or up][token half]
  static TURNOUT_DEVICE void multiply_scales(float (&scales)[4], const Scales& own) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = (i < 2 ? own.channels.low : own.channels.high) *
                  (i % 2 == 0 ? own.tokens.low : own.tokens.high);
    }
#pragma unroll
    for (float& scale : scales) ptx::pin(scale);
  }

  static TURNOUT_DEVICE void promote(TwinSums& total, TwinSums& partial, const float (&scales)[4]) {
    tile::pin<twin_rows>(partial);
#pragma unroll
    for (int i = 0; i < TwinSums::count; ++i) {
      total.value[i] = fmaf(partial.value[i], scales[i / 2 % 4], total.value[i]);
    }
    tile::pin<twin_rows>(total);
  }

  const GemmParams& params_;
  tile::SharedAddress base_;
  Stages<Policy, Unswapped>& stages_;
  int warpgroup_;
  int token_;  ///< The first of this thread's two.
  tile::SharedAddress scales_ = 0;
};

}  // namespace turnout::cuda
