// The main loops that add each group's sums to FP32 totals: for scales that change along K, and for
// FP8, whose wgmma keeps only about 14 bits of a sum. While one warpgroup adds, another keeps the
// tensor cores busy.
#pragma once

#include <type_traits>

#include "cuda/sm90/stage_reader.cuh"

namespace turnout::cuda {

template <class Policy, class Schedule>
class PromotedLoops : StageReader<Policy, Schedule> {
  using Reader = StageReader<Policy, Schedule>;
  using Reader::block_of, Reader::tokens, Reader::params_, Reader::base_, Reader::ring_,
      Reader::thread_, Reader::panels, Reader::steps;
  using Element = typename Policy::Element;
  using Block = typename Policy::Block;

 public:
  using Reader::Reader;
  using Totals = tile::SumTile<float, Schedule::max_width>[Schedule::panels];

  template <int Width>
  TURNOUT_DEVICE void run(Totals& totals) {
    if constexpr (Width > 128) {
      run_promoted_in_parts<Width>(totals);
    } else if constexpr (!Policy::in_registers && !Policy::has_block_scales) {
      run_promoted_blocks<Width>(totals);
    } else {
      run_promoted<Width>(totals);
    }
  }

  TURNOUT_DEVICE void skip(Totals& totals) {
    ring_.skip_tile();
#pragma unroll
    for (auto& panel : totals) tile::zero(panel);  // Or the last tile's stay live.
  }

 private:
  using Operand =
      std::conditional_t<Policy::in_registers, tile::Fragment<Element>, tile::Descriptor<Element>>;
  using Operands = Operand[Policy::promote_steps];

  template <int Width>
  TURNOUT_DEVICE void run_promoted(Totals& totals) {
    tile::SumTile<typename Element::Sum, Width> partial;
    tile::zero(partial);
#pragma unroll
    for (auto& panel : totals) tile::zero(panel);
    for (int index = 0; index < params_.weights.layout.blocks; ++index) {
      ring_.wait_for_stage();
      tile::FloatPair early_scales[Width / 8 < 8 ? Width / 8 : 8];
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) {
        if constexpr (Policy::in_registers && Width == 128) ptx::pin(thread_);  // As below.
        const Block block = block_of(panel);
#pragma unroll 1
        for (int step = 0; step < steps; step += Policy::promote_steps) {
          Operands operands;  // They must outlive the wait.
          unpack_group(operands, block, step);
          multiply_group(partial, operands, step, 0);
          if (Policy::has_block_scales && panel == 0) read_early(early_scales);
          ptx::wgmma_wait<0>();
          tile::pin<Width>(partial);
          promote(totals[panel], partial, block.scale(step), early_scales);
        }
      }
      ring_.advance();
      ring_.release_previous();
    }
  }

  /// The same where a block is one group. Two warpgroups only just hide each other's additions, so
  /// the next stage is awaited while this one's last wgmma runs.
  template <int Width>
  TURNOUT_DEVICE void run_promoted_blocks(Totals& totals) {
    tile::SumTile<typename Element::Sum, Width> partial = {};
#pragma unroll
    for (auto& panel : totals) tile::zero(panel);
    ring_.wait_for_stage();
#pragma unroll 1
    for (int left = params_.weights.layout.blocks; left > 0; --left) {
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) {
        const Block block = block_of(panel);
        Operands operands;
        unpack_group(operands, block, 0);
        multiply_group(partial, operands, 0, 0);
        const tile::FloatPair scales = block.scale(0);
        if (panel == panels - 1) {
          ring_.advance();
          if (left > 1) ring_.wait_for_stage();
        }
        ptx::wgmma_wait<0>();
        if (panel == panels - 1) ring_.release_previous();
        add_scaled(totals[panel], 0, partial, scales);
      }
    }
  }

  template <class Sum, int Width>
  static TURNOUT_DEVICE void add_scaled(tile::SumTile<float, Schedule::max_width>& total,
                                        int first_token, tile::SumTile<Sum, Width>& partial,
                                        tile::FloatPair scales) {
    tile::pin<Width>(partial);
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) {
      float& sum = total.value[first_token / 2 + i];
      sum = fmaf(static_cast<float>(partial.value[i]), i % 4 < 2 ? scales.low : scales.high, sum);
      ptx::pin(sum);
    }
  }

  /// Past 128 tokens, totals leave no room for a whole second set of sums. So the tokens go in
  /// three parts, each added while the next is multiplied.
  template <int Width>
  TURNOUT_DEVICE void run_promoted_in_parts(Totals& totals) {
    static_assert(Policy::promote_steps == steps && !Policy::has_block_scales);
    constexpr int part_width = Width / 3;
    tile::SumTile<typename Element::Sum, part_width> partials[2] = {};
#pragma unroll
    for (auto& panel : totals) tile::zero(panel);
#pragma unroll 1
    for (int index = 0; index < params_.weights.layout.blocks; ++index) {
      ring_.wait_for_stage();
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) {
        ptx::pin(thread_);  // Or the block's addresses take registers throughout.
        const Block block = block_of(panel);
        Operands operands;
        unpack_group(operands, block, 0);
        multiply_group(partials[0], operands, 0, 0);
        const tile::FloatPair scales = block.scale(0);
#pragma unroll
        for (int part = 0; part < 3; ++part) {
          if (part < 2) multiply_group(partials[1 - part], operands, 0, (part + 1) * part_width);
          part < 2 ? ptx::wgmma_wait<1>() : ptx::wgmma_wait<0>();
          add_scaled(totals[panel], part * part_width, partials[part % 2], scales);
        }
      }
      ring_.advance();
      ring_.release_previous();
    }
  }

  static TURNOUT_DEVICE void unpack_group(Operands& operands, const Block& block, int first_step) {
#pragma unroll
    for (int i = 0; i < Policy::promote_steps; ++i) {
      operands[i] = block.operand(first_step + i);
      if constexpr (Policy::in_registers) tile::pin(operands[i]);
    }
  }

  template <class Sum, int Width>
  TURNOUT_DEVICE void multiply_group(tile::SumTile<Sum, Width>& partial, const Operands& operands,
                                     int first_step, int first_token) const {
    tile::pin<Width>(partial);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Policy::promote_steps; ++i) {
      tile::warpgroup::multiply<Width>(partial, operands[i], tokens(first_step + i, first_token),
                                       i > 0);
    }
    ptx::wgmma_commit();
  }

  /// The scales of this thread's two tokens in one group of eight.
  TURNOUT_DEVICE tile::FloatPair token_scales(int eighth) const {
    return *ptx::shared_pointer<const tile::FloatPair>(
        base_ + params_.shared.block_scales.at(ring_.stage()) + eighth * 32 + (thread_ & 3) * 8);
  }

  /// Shared memory is slow while wgmma reads it, so as many scales as there are registers for are
  /// loaded once for both panels, and before the wait.
  template <int Count>
  TURNOUT_DEVICE void read_early(tile::FloatPair (&scales)[Count]) const {
#pragma unroll
    for (int eighth = 0; eighth < Count; ++eighth) scales[eighth] = token_scales(eighth);
  }

  template <class Sum, int Width, int Early>
  TURNOUT_DEVICE void promote(tile::SumTile<float, Schedule::max_width>& total,
                              const tile::SumTile<Sum, Width>& partial, tile::FloatPair row_scales,
                              const tile::FloatPair (&early_scales)[Early]) const {
#pragma unroll
    for (int eighth = 0; eighth < Width / 8; ++eighth) {
      tile::FloatPair columns = {1.0F, 1.0F};
      if constexpr (Policy::has_block_scales)
        columns = eighth < Early ? early_scales[eighth % Early] : token_scales(eighth);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale =
            (i < 2 ? row_scales.low : row_scales.high) * (i % 2 == 0 ? columns.low : columns.high);
        float& sum = total.value[eighth * 4 + i];
        sum = fmaf(static_cast<float>(partial.value[eighth * 4 + i]), scale, sum);
      }
    }
  }
};

}  // namespace turnout::cuda
