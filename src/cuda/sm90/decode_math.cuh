// The decode kernel's math on wgmma, for the formats that mma.sync does not serve.
#pragma once

#include "cuda/decode/kernel.cuh"
#include "cuda/sm90/mainloop.cuh"

namespace turnout::cuda::sm90 {

template <class Policy>
class WgmmaMath {
  using Element = typename Policy::Element;
  using Block = typename Policy::Block;
  using Sum = typename Element::Sum;
  static constexpr int steps = Policy::slabs * slab_steps;

 public:
  template <int Count>
  static TURNOUT_DEVICE void add(RowAccumulator<Policy>& accumulators, const Block (&blocks)[2],
                                 const SharedRow<Policy>& row, int first_block) {
    if constexpr (Policy::promote_steps == 0) {
      add_direct<Count>(accumulators, blocks, row, first_block);
    } else {
      add_promoted<Count>(accumulators, blocks, row, first_block);
    }
  }

 private:
  template <int Count>
  static TURNOUT_DEVICE void add_direct(RowAccumulator<Policy>& accumulators,
                                        const Block (&blocks)[2], const SharedRow<Policy>& row,
                                        int first_block) {
    static_assert(!Policy::in_registers);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Count * steps; ++step) {
      wgmma<row_width>(accumulators, blocks[step / steps].operand(step % steps),
                       row.step(first_block * steps + step), step > 0 || first_block > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    pin<row_width>(accumulators);
  }

  /// Partial sums this narrow take few registers, so all of a chunk's groups are in flight
  /// together.
  template <int Count>
  static TURNOUT_DEVICE void add_promoted(RowAccumulator<Policy>& accumulators,
                                          const Block (&blocks)[2], const SharedRow<Policy>& row,
                                          int first_block) {
    constexpr int groups = steps / Policy::promote_steps;
    Accumulator<Sum, row_width> partials[Count * groups] = {};
    Operand<Policy> operands[Count][steps];
#pragma unroll
    for (auto& partial : partials) pin<row_width>(partial);
#pragma unroll
    for (int block = 0; block < Count; ++block) {
      read_operands<Policy>(operands[block], blocks[block], 0);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        wgmma<row_width>(partials[block * groups + step / Policy::promote_steps],
                         operands[block][step], row.step((first_block + block) * steps + step),
                         step % Policy::promote_steps > 0);
      }
      ptx::wgmma_commit();
    }
    tile::FloatPair scales[Count * groups];
#pragma unroll
    for (int i = 0; i < Count * groups; ++i) {
      scales[i] = blocks[i / groups].scale(i % groups * Policy::promote_steps);
      if constexpr (Policy::has_block_scales) {
        const float column = row.block_scale(first_block + i / groups);
        scales[i] = {scales[i].low * column, scales[i].high * column};
      }
    }
    ptx::wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < Count * groups; ++i) {
      pin<row_width>(partials[i]);
      float(&accumulator)[4] = accumulators.value;
      accumulator[0] =
          fmaf(static_cast<float>(partials[i].value[0]), scales[i].low, accumulator[0]);
      accumulator[2] =
          fmaf(static_cast<float>(partials[i].value[2]), scales[i].high, accumulator[2]);
    }
  }
};

}  // namespace turnout::cuda::sm90
