// INT4 weights with INT8 or FP8 activations. A code less its zero point fits either type exactly,
// so the weights are not rounded again: each group's sum is scaled in FP32.
#include "cuda/formats/block_reader.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda {
namespace {

template <class T, int GroupSteps>
struct Int4To8 : PolicyDefaults {
  using Element = T;
  static constexpr int slabs = 1;
  static constexpr bool in_registers = true;
  static constexpr int promote_steps = GroupSteps;
  static constexpr int wide_width = 128;
  static constexpr int chunk_blocks = GroupSteps == block_spans ? 2 : 1;

  class Block {
   public:
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {}

    TURNOUT_DEVICE tile::Fragment<T> operand(int step) const {
      const uint32_t zeros = reader_.zeros(step / GroupSteps);
      tile::Fragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragment.registers.word[i] =
            centre(reader_.codes(step * 2 + i / 2) >> i % 2 * 4 & 0x0F0F0F0F,
                   ptx::permute(zeros, 0, i % 2 * 0x1111));
      }
      return fragment;
    }

    TURNOUT_DEVICE tile::FloatPair scale(int step) const {
      constexpr float unit = is_integer ? 1.0F : -512.0F;
      const tile::FloatPair scales = reader_.scales(step / GroupSteps);
      return {scales.low * unit, scales.high * unit};
    }

   private:
    static constexpr bool is_integer = tile::same_type<T, tile::s8>;

    /// Four codes less four zero points, with no carry between bytes.
    static TURNOUT_DEVICE uint32_t centre(uint32_t codes, uint32_t zeros) {
      if constexpr (is_integer) {
        return (codes + (0x80808080 - zeros)) ^ 0x80808080;
      } else {
        // The E4M3 bytes 0 to 15 are those numbers over 512, so the result is a sign and a
        // magnitude m. Above the zero point `biased` is 0x80 + m - 1, which lacks 1 and is
        // negative; otherwise it is 0x7F - m, which wants its bits flipped. Hence the unit -512.
        const uint32_t biased = codes + (0x7F7F7F7F - zeros);
        const uint32_t above = ptx::permute(biased, 0, 0xBA98);
        constexpr uint32_t inverse_of_255 = 0xFEFEFEFF;
        return above * inverse_of_255 + (biased ^ (~above & 0x7F7F7F7F));
      }
    }

    BlockReader reader_;
  };
};

template <class T>
GemmKernels by_group(int groups_a_block) {
  return groups_a_block == 1 ? kernels_of<Int4To8<T, block_spans>>() : kernels_of<Int4To8<T, 1>>();
}

}  // namespace

GemmKernels int4_to_8_kernels(DType tokens, const BlockLayout& block) {
  if (block.is_symmetric_group()) return symmetric_int4_to_8_kernels(tokens);
  return tokens == DType::int8 ? by_group<tile::s8>(block.groups)
                               : by_group<tile::e4m3>(block.groups);
}

}  // namespace turnout::cuda
