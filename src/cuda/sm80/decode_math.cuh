// The decode kernel's math for 8-bit activations, on mma.sync.
#pragma once

#include "cuda/decode/kernel.cuh"
#include "cuda/sm80/multiply.cuh"

namespace turnout::cuda::sm80 {

template <class Policy>
class ByteMath {
 public:
  template <int Count>
  static TURNOUT_DEVICE void add(RowAccumulator<Policy>& accumulators,
                                 const typename Policy::Block (&blocks)[2],
                                 const SharedRows<Policy>& rows, int first_block) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      add_block<Policy, max_decode_tokens, 1>(&accumulators, &blocks[i],
                                              BlockTokens{rows, first_block + i});
    }
  }

 private:
  struct BlockTokens {
    const SharedRows<Policy>& rows;
    int block;

    TURNOUT_DEVICE tile::Quad read(int /*group*/, int step, uint32_t /*zero*/) const {
      return ptx::ldmatrix(rows.part(block * slab_steps + step));
    }
    TURNOUT_DEVICE tile::FloatPair scales(int /*group*/, int run) const {
      return rows.block_scales(block * token_groups<Policy> + run);
    }
  };
};

}  // namespace turnout::cuda::sm80
