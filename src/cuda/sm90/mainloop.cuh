// A math warpgroup's walk along K for one tile. Whatever the width or schedule, an accumulator
// takes the same steps in the same order, which makes the GEMM batch-invariant.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/formats/dequantizer.cuh"
#include "cuda/sm90/params.h"
#include "cuda/sm90/scheduler.cuh"
#include "turnout/tile/detail/wgmma.h"
#include "turnout/tile/ptx/cluster.h"

namespace turnout::cuda::sm90 {

using tile::detail::wgmma;

/// A step of weights as wgmma takes it: in registers, or by a descriptor of shared memory.
template <class Policy, class Element = typename Policy::Element>
using Operand = std::conditional_t<Policy::in_registers, Fragment<Element>, Descriptor<Element>>;

template <class Policy, int Count>
TURNOUT_DEVICE void read_operands(Operand<Policy> (&operands)[Count],
                                  const typename Policy::Block& block, int first_step) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    operands[i] = block.operand(first_step + i);
    if constexpr (Policy::in_registers) pin(operands[i]);
  }
}

/// A math warp's end of the pipeline.
template <class Policy, class Schedule>
class Stages : public PipelineState {
 public:
  TURNOUT_DEVICE Stages(const GemmParams& params, tile::SharedAddress base)
      : PipelineState(base + params.shared.barriers, params.shared.stages), params_(params) {}

  TURNOUT_DEVICE void wait_for_stage() const {
    wait_until_full();
    // Gathered rows were written through the generic proxy, and wgmma reads through the other.
    if (params_.tokens.gather != nullptr) ptx::fence_proxy_async();
  }

  /// For ordinary loads from the next `Count` stages. A barrier takes about 40 cycles to answer, so
  /// all are asked at once.
  template <int Count>
  TURNOUT_DEVICE void wait_for_stages() const {
    if constexpr (Count > 1) {
      bool all_full = true;
      PipelineState ahead = *this;
#pragma unroll
      for (int i = 0; i < Count; ++i, ahead.advance()) all_full &= ahead.is_full();
      if (all_full) return;
    }
    PipelineState ahead = *this;
#pragma unroll
    for (int i = 0; i < Count; ++i, ahead.advance()) ahead.wait_until_full();
  }

  /// In a cluster, each CTA's loader also fills its peer's stage, so both must hear of a release.
  TURNOUT_DEVICE void release_previous(bool holds_one = true) const {
    PipelineState::release_previous(holds_one);
    if constexpr (may_cluster<Policy, Schedule>) {
      const int back = stage() == 0 ? 1 - params_.shared.stages : 1;
      const tile::SharedAddress empty = full() - back * stage_barrier_bytes + 8;
      ptx::arrive_at_peer(empty, holds_one && params_.tiles.table.clustered);
    }
  }

  /// For a warpgroup whose part of the tile lies outside the matrix.
  TURNOUT_DEVICE void skip_tile() {
#pragma unroll 1
    for (int block = 0; block < params_.weights.layout.blocks; ++block) {
      wait_until_full();
      advance();
      release_previous();
    }
  }

 private:
  const GemmParams& params_;
};

/// Where a math warpgroup finds its operands in the pipeline.
template <class Policy, class Schedule>
class StageReader {
 public:
  TURNOUT_DEVICE StageReader(const GemmParams& params, tile::SharedAddress base,
                             Stages<Policy, Schedule>& pipeline, int warpgroup, int thread)
      : params_(params), base_(base), pipeline_(pipeline), warpgroup_(warpgroup), thread_(thread) {}

 protected:
  using Element = typename Policy::Element;
  using Block = typename Policy::Block;
  static constexpr int panels = Schedule::panels;
  static constexpr int steps = Policy::slabs * slab_steps;

  TURNOUT_DEVICE Block block_of(int panel) const {
    const int offset = params_.shared.weights.at(pipeline_.stage()) +
                       (warpgroup_ * panels + panel) * params_.shared.panel_stride;
    return Block(base_ + offset, params_.weights.groups, thread_);
  }

  TURNOUT_DEVICE Descriptor<Element> tokens(int step, int first = 0) const {
    const int offset = params_.shared.tokens.at(pipeline_.stage()) +
                       step / slab_steps * params_.shared.slab_stride + first * tile::slab_bytes;
    return SwizzledTile<Element>{within_cta(base_) + offset}.step(step % slab_steps);
  }

  /// This lane's address for `StepPair::read`.
  TURNOUT_DEVICE tile::SharedAddress token_part(int step) const {
    const int own = SwizzledTile<Element>::offset(thread_ & 7, thread_ * 2 & 48);
    return base_ + params_.shared.tokens.at(pipeline_.stage()) +
           step / slab_steps * params_.shared.slab_stride + (own ^ step % slab_steps * step_bytes);
  }

  const GemmParams& params_;
  tile::SharedAddress base_;
  Stages<Policy, Schedule>& pipeline_;
  int warpgroup_;
  int thread_;
};

/// The main loops in which the tensor cores accumulate along all of K.
template <class Policy, class Schedule>
class DirectLoops : StageReader<Policy, Schedule> {
  using Reader = StageReader<Policy, Schedule>;
  using Reader::block_of, Reader::tokens, Reader::token_part, Reader::params_, Reader::pipeline_,
      Reader::panels, Reader::steps;
  using Element = typename Policy::Element;
  using Block = typename Policy::Block;

 public:
  using Reader::Reader;
  using Accumulators = Accumulator<typename Element::Sum, Schedule::max_width>[Schedule::panels];

  template <int Width>
  TURNOUT_DEVICE void run(Accumulators& accumulators) {
    if constexpr (has_mma_sync<Policy> && Width <= 16) {
      // With mma.sync every warp loads all tokens, which for 16 pays only in a lone warpgroup.
      if (Width == 8 || params_.warpgroups == 1) return run_mma_sync<Width>(accumulators[0]);
    }
    if constexpr (Policy::in_registers) {
      run_dequantized<Width>(accumulators);
    } else {
      run_from_shared<Width>(accumulators);
    }
  }

  TURNOUT_DEVICE void skip(Accumulators& /*accumulators*/) { pipeline_.skip_tile(); }

 private:
  template <int Width>
  TURNOUT_DEVICE void finish(Accumulators& accumulators) const {
    ptx::wgmma_wait<0>();
#pragma unroll
    for (auto& panel : accumulators) pin<Width>(panel);
    pipeline_.release_previous();
  }

  template <int Width>
  TURNOUT_DEVICE void run_from_shared(Accumulators& accumulators) {
#pragma unroll 1
    for (int block = 0; block < params_.weights.layout.blocks; ++block) {
      pipeline_.wait_for_stage();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < steps * panels; ++i) {
        const int step = i / panels;
        wgmma<Width>(accumulators[i % panels], block_of(i % panels).operand(step), tokens(step),
                     step > 0 || block > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      pipeline_.release_previous(block > 0);
      pipeline_.advance();
    }
    finish<Width>(accumulators);
  }

  /// The last two steps of each iteration are held back, to be multiplied while the next
  /// iteration's loads from shared memory are under way.
  template <int Width, class Acc>
  TURNOUT_DEVICE void run_mma_sync(Acc& accumulator) {
    static_assert(panels == 1);
    zero(accumulator);
    StepPair<Element, Width> held = {};
    int left = params_.weights.layout.blocks;
    // Taking two stages at once would leave a short pipeline too few to load.
    if (params_.shared.stages >= 6) {
#pragma unroll 1
      for (; left >= 2; left -= 2) add_blocks<2>(accumulator, held);
    }
#pragma unroll 1
    for (; left > 0; --left) add_blocks<1>(accumulator, held);
    held.add_to(accumulator);
  }

  template <int Count, int Width, class Acc>
  TURNOUT_DEVICE void add_blocks(Acc& accumulator, StepPair<Element, Width>& held) {
    pipeline_.template wait_for_stages<Count>();
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Block block = block_of(0);
#pragma unroll
      for (int step = 0; step < steps; step += 2) {
        StepPair<Element, Width> next;
        next.read(block, step, token_part(step));
        held.add_to(accumulator);
        held = next;
      }
      pipeline_.advance();
      pipeline_.release_previous();
    }
  }

  /// One batch of fragments is dequantized while the tensor cores read the other. No wgmma is in
  /// flight from one iteration to the next, because ptxas would then reserve its fragments'
  /// registers for the whole kernel, once for each width.
  template <int Width>
  TURNOUT_DEVICE void run_dequantized(Accumulators& accumulators) {
    constexpr bool has_room = Policy::dequantizes_lightly && Width <= (panels == 1 ? 32 : 128);
    constexpr int batch_steps = std::min((has_room ? 4 : 2) / panels, steps / 2);
    constexpr int batches = steps / batch_steps;
    Fragment<Element> fragments[2][batch_steps * panels];
    Block blocks[panels];
    open_stage(blocks);
    dequantize(fragments[0], blocks, 0);
#pragma unroll 1
    for (int block = 0; block < params_.weights.layout.blocks;) {
      ptx::pin(block);  // Hiding the counter keeps the compiler from peeling the first iteration.
#pragma unroll
      for (int batch = 0; batch < batches; ++batch) {
        if (batch > 1) ptx::wgmma_wait<1>();
        if (batch > 0) dequantize(fragments[batch % 2], blocks, batch * batch_steps);
        multiply_batch<Width>(accumulators, fragments[batch % 2], batch * batch_steps, block == 0);
      }
      pipeline_.advance();
      ptx::wgmma_wait<1>();
      if (++block < params_.weights.layout.blocks) {
        open_stage(blocks);
        dequantize(fragments[0], blocks, 0);
      }
      finish<Width>(accumulators);
    }
  }

  TURNOUT_DEVICE void open_stage(Block (&blocks)[panels]) const {
    pipeline_.wait_for_stage();
#pragma unroll
    for (int panel = 0; panel < panels; ++panel) blocks[panel] = block_of(panel);
  }

  /// `batch` is [step][panel].
  template <int Count>
  static TURNOUT_DEVICE void dequantize(Fragment<Element> (&batch)[Count],
                                        const Block (&blocks)[panels], int first_step) {
#pragma unroll
    for (int i = 0; i < Count; ++i) batch[i] = blocks[i % panels].operand(first_step + i / panels);
#pragma unroll
    for (auto& fragment : batch) pin(fragment);
  }

  template <int Width, int Count>
  TURNOUT_DEVICE void multiply_batch(Accumulators& accumulators,
                                     const Fragment<Element> (&batch)[Count], int first_step,
                                     bool first_block) const {
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int step = first_step + i / panels;
      wgmma<Width>(accumulators[i % panels], batch[i], tokens(step), step > 0 || !first_block);
    }
    ptx::wgmma_commit();
  }
};

/// The main loops that promote each group's partial sums to FP32 accumulators: for scales that
/// change along K, and for FP8, whose wgmma keeps only about 14 bits of a sum. While one warpgroup
/// promotes, another keeps the tensor cores busy.
template <class Policy, class Schedule>
class PromotedLoops : StageReader<Policy, Schedule> {
  using Reader = StageReader<Policy, Schedule>;
  using Reader::block_of, Reader::tokens, Reader::params_, Reader::base_, Reader::pipeline_,
      Reader::thread_, Reader::panels, Reader::steps;
  using Element = typename Policy::Element;
  using Block = typename Policy::Block;

 public:
  using Reader::Reader;
  using Accumulators = Accumulator<float, Schedule::max_width>[Schedule::panels];

  template <int Width>
  TURNOUT_DEVICE void run(Accumulators& accumulators) {
    if constexpr (Width > 128) {
      run_promoted_in_parts<Width>(accumulators);
    } else if constexpr (!Policy::in_registers && !Policy::has_block_scales) {
      run_promoted_blocks<Width>(accumulators);
    } else {
      run_promoted<Width>(accumulators);
    }
  }

  TURNOUT_DEVICE void skip(Accumulators& accumulators) {
    pipeline_.skip_tile();
#pragma unroll
    // Zero them, or ptxas keeps the previous tile's accumulators in registers.
    for (auto& panel : accumulators) zero(panel);
  }

 private:
  using Operands = Operand<Policy>[Policy::promote_steps];

  template <int Width>
  TURNOUT_DEVICE void run_promoted(Accumulators& accumulators) {
    Accumulator<typename Element::Sum, Width> partial;
    zero(partial);
#pragma unroll
    for (auto& panel : accumulators) zero(panel);
    for (int index = 0; index < params_.weights.layout.blocks; ++index) {
      pipeline_.wait_for_stage();
      tile::FloatPair early_scales[Width / 8 < 8 ? Width / 8 : 8];
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) {
        // As in `run_promoted_in_parts`.
        if constexpr (Policy::in_registers && Width == 128) ptx::pin(thread_);
        const Block block = block_of(panel);
#pragma unroll 1
        for (int step = 0; step < steps; step += Policy::promote_steps) {
          Operands operands;  // They must outlive the wait.
          read_operands<Policy>(operands, block, step);
          multiply_group(partial, operands, step, 0);
          if (Policy::has_block_scales && panel == 0) read_early(early_scales);
          ptx::wgmma_wait<0>();
          pin<Width>(partial);
          promote(accumulators[panel], partial, block.scale(step), early_scales);
        }
      }
      pipeline_.advance();
      pipeline_.release_previous();
    }
  }

  /// For a block that is one group. Two warpgroups only just hide each other's promotion, so the
  /// next stage is awaited while this one's last wgmma runs.
  template <int Width>
  TURNOUT_DEVICE void run_promoted_blocks(Accumulators& accumulators) {
    Accumulator<typename Element::Sum, Width> partial = {};
#pragma unroll
    for (auto& panel : accumulators) zero(panel);
    pipeline_.wait_for_stage();
#pragma unroll 1
    for (int left = params_.weights.layout.blocks; left > 0; --left) {
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) {
        const Block block = block_of(panel);
        Operands operands;
        read_operands<Policy>(operands, block, 0);
        multiply_group(partial, operands, 0, 0);
        const tile::FloatPair scales = block.scale(0);
        if (panel == panels - 1) {
          pipeline_.advance();
          if (left > 1) pipeline_.wait_for_stage();
        }
        ptx::wgmma_wait<0>();
        if (panel == panels - 1) pipeline_.release_previous();
        add_scaled(accumulators[panel], 0, partial, scales);
      }
    }
  }

  template <class Sum, int Width>
  static TURNOUT_DEVICE void add_scaled(Accumulator<float, Schedule::max_width>& total,
                                        int first_token, Accumulator<Sum, Width>& partial,
                                        tile::FloatPair scales) {
    pin<Width>(partial);
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) {
      float& sum = total.value[first_token / 2 + i];
      sum = fmaf(static_cast<float>(partial.value[i]), i % 4 < 2 ? scales.low : scales.high, sum);
      ptx::pin(sum);
    }
  }

  /// Past 128 tokens, the accumulators leave no registers for a whole set of partial sums. So the
  /// tokens go in three parts, each promoted while the next is multiplied.
  template <int Width>
  TURNOUT_DEVICE void run_promoted_in_parts(Accumulators& accumulators) {
    static_assert(Policy::promote_steps == steps && !Policy::has_block_scales);
    constexpr int part_width = Width / 3;
    Accumulator<typename Element::Sum, part_width> partials[2] = {};
#pragma unroll
    for (auto& panel : accumulators) zero(panel);
#pragma unroll 1
    for (int index = 0; index < params_.weights.layout.blocks; ++index) {
      pipeline_.wait_for_stage();
#pragma unroll
      for (int panel = 0; panel < panels; ++panel) {
        // Without this pin, the block's addresses stay in registers through the whole loop.
        ptx::pin(thread_);
        const Block block = block_of(panel);
        Operands operands;
        read_operands<Policy>(operands, block, 0);
        multiply_group(partials[0], operands, 0, 0);
        const tile::FloatPair scales = block.scale(0);
#pragma unroll
        for (int part = 0; part < 3; ++part) {
          if (part < 2) multiply_group(partials[1 - part], operands, 0, (part + 1) * part_width);
          part < 2 ? ptx::wgmma_wait<1>() : ptx::wgmma_wait<0>();
          add_scaled(accumulators[panel], part * part_width, partials[part % 2], scales);
        }
      }
      pipeline_.advance();
      pipeline_.release_previous();
    }
  }

  template <class Sum, int Width>
  TURNOUT_DEVICE void multiply_group(Accumulator<Sum, Width>& partial, const Operands& operands,
                                     int first_step, int first_token) const {
    pin<Width>(partial);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Policy::promote_steps; ++i) {
      wgmma<Width>(partial, operands[i], tokens(first_step + i, first_token), i > 0);
    }
    ptx::wgmma_commit();
  }

  /// The scales of this thread's two tokens in one group of eight.
  TURNOUT_DEVICE tile::FloatPair token_scales(int eighth) const {
    return *ptx::shared_pointer<const tile::FloatPair>(
        base_ + params_.shared.block_scales.at(pipeline_.stage()) + eighth * 32 +
        (thread_ & 3) * 8);
  }

  /// Shared memory is slow while wgmma reads it, so as many scales as there are registers for are
  /// loaded once for both panels, and before the wait.
  template <int Count>
  TURNOUT_DEVICE void read_early(tile::FloatPair (&scales)[Count]) const {
#pragma unroll
    for (int eighth = 0; eighth < Count; ++eighth) scales[eighth] = token_scales(eighth);
  }

  template <class Sum, int Width, int Early>
  TURNOUT_DEVICE void promote(Accumulator<float, Schedule::max_width>& total,
                              const Accumulator<Sum, Width>& partial, tile::FloatPair row_scales,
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

template <class Policy, class Schedule>
using Mainloop = std::conditional_t<Policy::promote_steps == 0, DirectLoops<Policy, Schedule>,
                                    PromotedLoops<Policy, Schedule>>;

/// Runs the loop of the narrowest width that holds `rows`.
template <class Schedule, int Width = Schedule::min_width, class Loops>
TURNOUT_DEVICE void run_mainloop(Loops& loops, typename Loops::Accumulators& accumulators,
                                 int rows) {
  if constexpr (Width < Schedule::max_width) {
    if (rows > Width)
      return run_mainloop<Schedule, (Width < 16 ? 16 : Width + 16)>(loops, accumulators, rows);
  }
  loops.template run<Width>(accumulators);
}

}  // namespace turnout::cuda::sm90
