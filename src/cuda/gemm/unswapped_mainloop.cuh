// The main loop of large FP8 tiles, with tokens on wgmma's 64-row side.
//
// FP8 sums are added to FP32 totals after every block. While wgmma runs, the registers have room
// for about one other instruction in four cycles, which those additions fill. With swapped operands
// each also needs its own product of two scales; here a thread has two tokens, and so four
// products. The sums are those of mainloop.cuh, bit for bit.
#pragma once

#include "cuda/gemm/schedule.h"
#include "cuda/gemm/stages.cuh"
#include "turnout/tile/ptx/fragment.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/register_tile.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::cuda {

using PanelSums = tile::SumTile<float, panel_rows>;

template <class Policy>
class UnswappedMainloop {
 public:
  using Totals = PanelSums[Unswapped::tile_panels];

  TURNOUT_DEVICE UnswappedMainloop(const GemmParams& params, tile::SharedAddress base,
                                   Stages<Policy, Unswapped>& stages, int warpgroup)
      : params_(params), base_(base), stages_(stages) {
    const int lane = static_cast<int>(threadIdx.x % tile::warp_threads);
    const int first = warpgroup * 64 + static_cast<int>(threadIdx.x / tile::warp_threads % 4) * 16;
    fragment_offset_ = tile::SwizzledTile<void>::offset(first + lane % 16, lane / 16 * 16);
    scale_offset_ = (first + lane / 4) * 4;
  }

  /// Adds to the first `panels` totals.
  template <int Panels = 1>
  TURNOUT_DEVICE void run(Totals& totals, int panels) {
    if constexpr (Panels < Unswapped::tile_panels) {
      if (panels > Panels) return run<Panels + 1>(totals, panels);
    }
    PanelSums partials[2] = {};
#pragma unroll 1
    for (int block = 0; block < params_.weights.layout.blocks; ++block) {
      stages_.wait_for_block(block);
      Fragments tokens;
      load(tokens);
      multiply(partials[0], tokens, 0);
      const tile::FloatPair own = token_scales();
#pragma unroll
      for (int panel = 0; panel < Panels; ++panel) {
        const tile::FloatPair channels = block_of(panel).scale(0);
        if (panel + 1 < Panels) {
          multiply(partials[(panel + 1) % 2], tokens, panel + 1);
          ptx::wgmma_wait<1>();
        } else {
          ptx::wgmma_wait<0>();
          stages_.advance();
          stages_.release_previous();
        }
        promote(totals[panel], partials[panel % 2], own, channels);
      }
    }
  }

 private:
  using Element = typename Policy::Element;
  using Fragments = tile::Fragment<Element>[tile::slab_steps];

  TURNOUT_DEVICE typename Policy::Block block_of(int panel) const {
    return {
        base_ + params_.shared.weights.at(stages_.stage()) + panel * params_.shared.panel_stride,
        params_.weights.groups, 0};
  }

  TURNOUT_DEVICE void load(Fragments& tokens) const {
    const tile::SharedAddress first =
        base_ + params_.shared.tokens.at(stages_.stage()) + fragment_offset_;
#pragma unroll
    for (int step = 0; step < tile::slab_steps; ++step) {
      tokens[step].registers = ptx::load_matrices(first ^ step * tile::step_bytes);
    }
  }

  TURNOUT_DEVICE tile::FloatPair token_scales() const {
    if constexpr (!Policy::has_block_scales) return {1.0F, 1.0F};
    const auto* scales = ptx::shared_pointer<const float>(
        base_ + params_.shared.block_scales.at(stages_.stage()) + scale_offset_);
    return {scales[0], scales[8]};
  }

  TURNOUT_DEVICE void multiply(PanelSums& partial, const Fragments& tokens, int panel) const {
    const typename Policy::Block block = block_of(panel);
    tile::pin<panel_rows>(partial);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < tile::slab_steps; ++step) {
      tile::warpgroup::multiply<panel_rows>(partial, tokens[step], block.operand(step), step > 0);
    }
    ptx::wgmma_commit();
  }

  static TURNOUT_DEVICE void promote(PanelSums& total, PanelSums& partial, tile::FloatPair tokens,
                                     tile::FloatPair channels) {
    tile::pin<panel_rows>(partial);
#pragma unroll
    for (int i = 0; i < PanelSums::count; ++i) {
      const float scale = (i / 4 % 2 == 0 ? channels.low : channels.high) *
                          (i / 2 % 2 == 0 ? tokens.low : tokens.high);
      total.value[i] = fmaf(partial.value[i], scale, total.value[i]);
    }
    tile::pin<panel_rows>(total);
  }

  const GemmParams& params_;
  tile::SharedAddress base_;
  Stages<Policy, Unswapped>& stages_;
  int fragment_offset_;
  int scale_offset_;
};

}  // namespace turnout::cuda
