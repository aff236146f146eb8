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
                                 const SharedRows<Policy>& rows, int first_block) {
    if constexpr (Policy::promote_steps == 0) {
      add_direct<Count>(accumulators, blocks, rows, first_block);
    } else {
      add_promoted<Count>(accumulators, blocks, rows, first_block);
    }
  }

 private:
  template <int Count>
  static TURNOUT_DEVICE void add_direct(RowAccumulator<Policy>& accumulators,
                                        const Block (&blocks)[2], const SharedRows<Policy>& rows,
                                        int first_block) {
    static_assert(!Policy::in_registers);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < Count * steps; ++step) {
      wgmma<max_decode_tokens>(accumulators, blocks[step / steps].operand(step % steps),
                               rows.step(first_block * steps + step), step > 0 || first_block > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    pin<max_decode_tokens>(accumulators);
  }

  /// Partial sums this narrow take few registers, so all of a chunk's groups are in flight
  /// together.
  template <int Count>
  static TURNOUT_DEVICE void add_promoted(RowAccumulator<Policy>& accumulators,
                                          const Block (&blocks)[2], const SharedRows<Policy>& rows,
                                          int first_block) {
    constexpr int groups = steps / Policy::promote_steps;
    Accumulator<Sum, max_decode_tokens> partials[Count * groups] = {};
    Operand<Policy> operands[Count][steps];
#pragma unroll
    for (auto& partial : partials) pin<max_decode_tokens>(partial);
#pragma unroll
    for (int block = 0; block < Count; ++block) {
      read_operands<Policy>(operands[block], blocks[block], 0);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < steps; ++step) {
        wgmma<max_decode_tokens>(
            partials[block * groups + step / Policy::promote_steps], operands[block][step],
            rows.step((first_block + block) * steps + step), step % Policy::promote_steps > 0);
      }
      ptx::wgmma_commit();
    }
    if constexpr (groups > 1) ptx::wgmma_wait<0>();  // Their scales need the operands' registers.
    float scales[Count * groups][4];
#pragma unroll
    for (int i = 0; i < Count * groups; ++i) {
      const tile::FloatPair channels = blocks[i / groups].scale(i % groups * Policy::promote_steps);
      tile::FloatPair tokens = {1.0F, 1.0F};
      if constexpr (Policy::has_block_scales) tokens = rows.block_scales(first_block + i / groups);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        scales[i][j] = j < 2 ? channels.low : channels.high;
        if constexpr (Policy::has_block_scales)
          scales[i][j] *= j % 2 == 0 ? tokens.low : tokens.high;
      }
    }
    ptx::wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < Count * groups; ++i) {
      pin<max_decode_tokens>(partials[i]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& sum = accumulators.value[j];
        sum = fmaf(static_cast<float>(partials[i].value[j]), scales[i][j], sum);
      }
    }
  }
};

}  // namespace turnout::cuda::sm90
