// The main loops in which the tensor cores keep the totals.
#pragma once

#include <algorithm>

#include "cuda/formats/warp_steps.cuh"
#include "cuda/sm90/stage_reader.cuh"

namespace turnout::cuda {

template <class Policy, class Schedule>
class DirectLoops : StageReader<Policy, Schedule> {
  using Reader = StageReader<Policy, Schedule>;
  using Reader::block_of, Reader::tokens, Reader::token_part, Reader::params_, Reader::ring_,
      Reader::panels, Reader::steps;
  using Element = typename Policy::Element;
  using Block = typename Policy::Block;

 public:
  using Reader::Reader;
  using Totals = tile::SumTile<typename Element::Sum, Schedule::max_width>[Schedule::panels];

  template <int Width>
  TURNOUT_DEVICE void run(Totals& totals) {
    if constexpr (multiplies_by_warp<Policy> && Width <= 16) {
      // Every warp loads all tokens, which for 16 pays only if its warpgroup is alone.
      if (Width == 8 || params_.warpgroups == 1) return run_by_warp<Width>(totals[0]);
    }
    if constexpr (Policy::in_registers) {
      run_unpacked<Width>(totals);
    } else {
      run_in_place<Width>(totals);
    }
  }

  TURNOUT_DEVICE void skip(Totals& /*totals*/) { ring_.skip_tile(); }

 private:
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

  /// A turn's last steps are held back, to be multiplied while the next one's loads are under way.
  template <int Width, class Sums>
  TURNOUT_DEVICE void run_by_warp(Sums& sums) {
    static_assert(panels == 1);
    tile::zero(sums);
    StepPair<Element, Width> held = {};
    int left = params_.weights.layout.blocks;
    // Taking two stages at once would leave a short ring too few to load.
    if (params_.shared.stages >= 6) {
#pragma unroll 1
      for (; left >= 2; left -= 2) add_blocks<2>(sums, held);
    }
#pragma unroll 1
    for (; left > 0; --left) add_blocks<1>(sums, held);
    held.add_to(sums);
  }

  template <int Count, int Width, class Sums>
  TURNOUT_DEVICE void add_blocks(Sums& sums, StepPair<Element, Width>& held) {
    ring_.template wait_for_stages<Count>();
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Block block = block_of(0);
#pragma unroll
      for (int step = 0; step < steps; step += 2) {
        StepPair<Element, Width> next;
        next.read(block, step, token_part(step));
        held.add_to(sums);
        held = next;
      }
      ring_.advance();
      ring_.release_previous();
    }
  }

  /// One batch of fragments is unpacked while the tensor cores read the other. Nothing is in flight
  /// where the loop turns: ptxas would reserve such fragments for the whole kernel, for each width.
  template <int Width>
  TURNOUT_DEVICE void run_unpacked(Totals& totals) {
    constexpr bool has_room = Policy::unpacks_lightly && Width <= (panels == 1 ? 32 : 128);
    constexpr int batch_steps = std::min((has_room ? 4 : 2) / panels, steps / 2);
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
};

}  // namespace turnout::cuda
