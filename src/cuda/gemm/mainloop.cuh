// A math warpgroup's walk along K for one tile. Whatever the width or schedule, a sum takes the
// same steps in the same order, which is why a token's bits don't depend on its batch.
//
// A format's policy gives:
//
//     Element           the tensor cores' type
//     slabs             128-byte slabs of tokens in a block
//     in_registers      whether weights are unpacked into fragments, or read by descriptor
//     promote_steps     wgmma between additions to FP32 totals; 0 to let wgmma keep the totals
//     has_block_scales  whether tokens have a scale for each block
//     Block             a thread's view of one panel's block
#pragma once

#include <type_traits>

#include "cuda/gemm/params.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/register_tile.h"
#include "turnout/tile/ring.h"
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

  TURNOUT_DEVICE Mainloop(const GemmParams& params, tile::SharedAddress base, tile::Ring ring,
                          int warpgroup, int thread)
      : params_(params), base_(base), ring_(ring), warpgroup_(warpgroup), thread_(thread) {}

  /// Runs the loop of the narrowest width that holds `rows`.
  template <int Width = Schedule::min_width>
  TURNOUT_DEVICE void run(Totals& totals, int rows) {
    if constexpr (Width < Schedule::max_width) {
      if (rows > Width) return run<(Width < 16 ? 16 : Width + 16)>(totals, rows);
    }
    if constexpr (Policy::promote_steps != 0) {
      run_promoted<Width>(totals);
    } else {
      for (int block = 0; block < params_.weights.layout.blocks; ++block) {
        wait_for_stage();
        if constexpr (Policy::in_registers) {
          multiply_unpacked<Width>(totals, block == 0);
        } else {
          multiply_in_place<Width>(totals, block == 0);
        }
        ring_.advance();
      }
      ptx::wgmma_wait<0>();
      pin_all<Width>(totals);
      ring_.release_previous();
    }
  }

 private:
  static constexpr int panels = Schedule::panels;
  static constexpr int steps = Policy::slabs * tile::slab_steps;

  TURNOUT_DEVICE void wait_for_stage() const {
    ring_.wait_until_full();
    // Gathered rows were written through the generic proxy, and wgmma reads through the other.
    if (params_.tokens.gather != nullptr) ptx::fence_proxy_async();
  }

  TURNOUT_DEVICE Block block_of(int panel) const {
    const int offset = params_.shared.weights.at(ring_.stage()) +
                       (warpgroup_ * panels + panel) * params_.shared.panel_stride;
    return Block(base_ + offset, params_.weights.layout.block, thread_);
  }

  TURNOUT_DEVICE tile::Descriptor<Element> tokens(int step) const {
    const int offset = params_.shared.tokens.at(ring_.stage()) +
                       step / tile::slab_steps * params_.shared.slab_stride;
    return tile::SwizzledTile<Element>{base_ + offset}.step(step % tile::slab_steps);
  }

  template <int Width>
  static TURNOUT_DEVICE void pin_all(Totals& totals) {
#pragma unroll
    for (auto& panel : totals) tile::pin<Width>(panel);
  }

  template <int Width>
  TURNOUT_DEVICE void multiply_in_place(Totals& totals, bool first) {
    pin_all<Width>(totals);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) {
        tile::warpgroup::multiply<Width>(totals[panel], block_of(panel).operand(step), tokens(step),
                                         step > 0 || !first);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (!first) ring_.release_previous();
  }

  /// One batch of fragments is unpacked while the tensor cores read the other. Nothing guards the
  /// registers of a running wgmma, so a batch is refilled only after the wait that covers it.
  template <int Width>
  TURNOUT_DEVICE void multiply_unpacked(Totals& totals, bool first) {
    constexpr int batch_steps = panels == 1 && Width <= 32 ? 4 : 2;
    static_assert(steps / batch_steps % 2 == 0, "a block must end on the second batch");
    Block blocks[panels];
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) blocks[panel] = block_of(panel);
#pragma unroll
    for (int batch = 0; batch < steps / batch_steps; ++batch) {
      auto& fragments = fragments_[batch % 2];
#pragma unroll
      for (int i = 0; i < batch_steps * panels; ++i) {
        fragments[i] = blocks[i % panels].operand(batch * batch_steps + i / panels);
      }
#pragma unroll
      for (int i = 0; i < batch_steps * panels; ++i) tile::pin(fragments[i]);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < batch_steps * panels; ++i) {
        const int step = batch * batch_steps + i / panels;
        tile::warpgroup::multiply<Width>(totals[i % panels], fragments[i], tokens(step),
                                         step > 0 || !first);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (batch == 0 && !first) ring_.release_previous();
    }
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
      wait_for_stage();
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) {
        const Block block = block_of(panel);
#pragma unroll(Policy::promote_steps == steps ? steps : 1)
        for (int step = 0; step < steps; step += Policy::promote_steps) {
          multiply_group(partial, block, step);
          promote(totals[panel], partial, block.scale(step));
        }
      }
      ring_.advance();
      ring_.release_previous();
    }
  }

  template <class Sum, int Width>
  TURNOUT_DEVICE void multiply_group(tile::SumTile<Sum, Width>& partial, const Block& block,
                                     int first_step) const {
    decltype(block.operand(0)) operands[Policy::promote_steps];
#pragma unroll
    for (int i = 0; i < Policy::promote_steps; ++i) {
      operands[i] = block.operand(first_step + i);
      if constexpr (Policy::in_registers) tile::pin(operands[i]);
    }
    tile::pin<Width>(partial);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Policy::promote_steps; ++i) {
      tile::warpgroup::multiply<Width>(partial, operands[i], tokens(first_step + i), i > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    tile::pin<Width>(partial);
  }

  template <class Sum, int Width>
  TURNOUT_DEVICE void promote(tile::SumTile<float, Schedule::max_width>& total,
                              const tile::SumTile<Sum, Width>& partial,
                              tile::FloatPair row_scales) const {
    const auto* token_scales = ptx::shared_pointer<const tile::FloatPair>(
        base_ + params_.shared.block_scales.at(ring_.stage()) + thread_ % 4 * 8);
#pragma unroll
    for (int eighth = 0; eighth < Width / 8; ++eighth) {
      tile::FloatPair columns = {1.0F, 1.0F};
      if constexpr (Policy::has_block_scales) columns = token_scales[eighth * 4];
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
  tile::Ring ring_;
  int warpgroup_;
  int thread_;
  tile::Fragment<Element> fragments_[2][4];
};

}  // namespace turnout::cuda
