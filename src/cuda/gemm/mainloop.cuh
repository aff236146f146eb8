// A math warpgroup's walk along K for one tile. Whatever the width or schedule, a sum takes the
// same steps in the same order, which is why a token's bits don't depend on its batch.
#pragma once

#include <type_traits>

#include "cuda/gemm/params.h"
#include "cuda/gemm/policy.h"
#include "cuda/gemm/stages.cuh"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/register_tile.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

template <class Policy, class Schedule>
class Mainloop {
 public:
  using Element = typename Policy::Element;
  using Block = typename Policy::Block;
  using Total = std::conditional_t<Policy::promote_steps == 0, typename Element::Sum, float>;
  using Totals = tile::SumTile<Total, Schedule::max_width>[Schedule::panels];

  TURNOUT_DEVICE Mainloop(const GemmParams& params, tile::SharedAddress base,
                          Stages<Policy, Schedule>& ring, int warpgroup, int thread)
      : params_(params), base_(base), ring_(ring), warpgroup_(warpgroup), thread_(thread) {}

  /// Runs the loop of the narrowest width that holds `rows`.
  template <int Width = Schedule::min_width>
  TURNOUT_DEVICE void run(Totals& totals, int rows) {
    if constexpr (Width < Schedule::max_width) {
      if (rows > Width) return run<(Width < 16 ? 16 : Width + 16)>(totals, rows);
    }
    if constexpr (Policy::promote_steps != 0 && Width > 128) {
      run_promoted_in_parts<Width>(totals);
    } else if constexpr (Policy::promote_steps != 0 && !Policy::in_registers &&
                         !Policy::has_block_scales) {
      run_promoted_blocks<Width>(totals);
    } else if constexpr (Policy::promote_steps != 0) {
      run_promoted<Width>(totals);
    } else if constexpr (Policy::in_registers) {
      run_unpacked<Width>(totals);
    } else {
      run_in_place<Width>(totals);
    }
  }

  TURNOUT_DEVICE void skip(Totals& totals) {
    ring_.skip_tile();
    if constexpr (Policy::promote_steps != 0) {
#pragma unroll
      for (auto& panel : totals) tile::zero(panel);  // Or the last tile's stay live.
    }
  }

 private:
  using Operand =
      std::conditional_t<Policy::in_registers, tile::Fragment<Element>, tile::Descriptor<Element>>;
  using Operands = Operand[Policy::promote_steps > 0 ? Policy::promote_steps : 1];
  static constexpr int panels = Schedule::panels;
  static constexpr int steps = Policy::slabs * tile::slab_steps;

  TURNOUT_DEVICE Block block_of(int panel) const {
    const int offset = params_.shared.weights.at(ring_.stage()) +
                       (warpgroup_ * panels + panel) * params_.shared.panel_stride;
    return Block(base_ + offset, params_.weights.groups, thread_);
  }

  TURNOUT_DEVICE tile::Descriptor<Element> tokens(int step, int first = 0) const {
    const int offset = params_.shared.tokens.at(ring_.stage()) +
                       step / tile::slab_steps * params_.shared.slab_stride +
                       first * tile::slab_bytes;
    return tile::SwizzledTile<Element>{within_block(base_) + offset}.step(step % tile::slab_steps);
  }

  template <int Width>
  TURNOUT_DEVICE void finish(Totals& totals) const {
    ptx::wgmma_wait<0>();
#pragma unroll
    for (auto& panel : totals) tile::pin<Width>(panel);
    ring_.release_previous();
  }

  template <int Width>
  TURNOUT_DEVICE void run_in_place(Totals& totals) {
#pragma unroll 1
    for (int block = 0; block < params_.weights.layout.blocks; ++block) {
      ring_.wait_for_stage();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < steps * panels; ++i) {
        const int step = i / panels;
        tile::warpgroup::multiply<Width>(totals[i % panels], block_of(i % panels).operand(step),
                                         tokens(step), step > 0 || block > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      ring_.release_previous(block > 0);
      ring_.advance();
    }
    finish<Width>(totals);
  }

  /// One batch of fragments is unpacked while the tensor cores read the other. Nothing is in flight
  /// where the loop turns: ptxas would reserve such fragments for the whole kernel, for each width.
  template <int Width>
  TURNOUT_DEVICE void run_unpacked(Totals& totals) {
    constexpr bool has_room = Policy::unpacks_lightly && Width <= (panels == 1 ? 32 : 128);
    constexpr int batch_steps = (has_room ? 4 : 2) / panels;
    constexpr int batches = steps / batch_steps;
    tile::Fragment<Element> fragments[2][batch_steps * panels];
    Block blocks[panels];
    open_stage(blocks);
    unpack(fragments[0], blocks, 0);
#pragma unroll 1
    for (int block = 0; block < params_.weights.layout.blocks;) {
      ptx::pin(block);  // Or the compiler makes a second copy of the loop for the first block.
#pragma unroll
      for (int batch = 0; batch < batches; ++batch) {
        if (batch > 1) ptx::wgmma_wait<1>();
        if (batch > 0) unpack(fragments[batch % 2], blocks, batch * batch_steps);
        multiply_batch<Width>(totals, fragments[batch % 2], batch * batch_steps, block == 0);
      }
      ring_.advance();
      ptx::wgmma_wait<1>();
      if (++block < params_.weights.layout.blocks) {
        open_stage(blocks);
        unpack(fragments[0], blocks, 0);
      }
      finish<Width>(totals);
    }
  }

  TURNOUT_DEVICE void open_stage(Block (&blocks)[panels]) const {
    ring_.wait_for_stage();
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) blocks[panel] = block_of(panel);
  }

  /// `batch` is [step][panel].
  template <int Count>
  static TURNOUT_DEVICE void unpack(tile::Fragment<Element> (&batch)[Count],
                                    const Block (&blocks)[panels], int first_step) {
#pragma unroll
    for (int i = 0; i < Count; ++i) batch[i] = blocks[i % panels].operand(first_step + i / panels);
#pragma unroll
    for (auto& fragment : batch) tile::pin(fragment);
  }

  template <int Width, int Count>
  TURNOUT_DEVICE void multiply_batch(Totals& totals, const tile::Fragment<Element> (&batch)[Count],
                                     int first_step, bool first_block) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int step = first_step + i / panels;
      tile::warpgroup::multiply<Width>(totals[i % panels], batch[i], tokens(step),
                                       step > 0 || !first_block);
    }
    ptx::wgmma_commit();
  }

  /// For scales that change along K, and for FP8, whose wgmma keeps only about 14 bits of a sum.
  /// While this warpgroup adds, another keeps the tensor cores busy.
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

  const GemmParams& params_;
  tile::SharedAddress base_;
  Stages<Policy, Schedule>& ring_;
  int warpgroup_;
  int thread_;
};

}  // namespace turnout::cuda
