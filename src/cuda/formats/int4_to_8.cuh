// INT4 weights with INT8 or FP8 activations (W4A8). A code less its zero point fits either type
// exactly, so the weights are not rounded again: each group's sum is scaled in FP32.
#pragma once

#include "cuda/formats/dequantizer.cuh"

namespace turnout::cuda {

template <class T, int GroupSteps>
struct Int4To8 : FormatDefaults {
  using Element = T;
  static constexpr int slabs = 1;
  static constexpr int block_code_bytes = nibble_code_bytes;
  static constexpr int promote_steps = GroupSteps;

  class Block {
   public:
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {}

    TURNOUT_DEVICE Fragment<T> operand(int step) const {
      const uint32_t zeros = reader_.zeros(step / GroupSteps);
      Fragment<T> fragment;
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

/// For int8_group, where tokens have a scale for every step.
struct Int4ToGrouped8 : Int4To8<tile::s8, 1> {
  static constexpr bool has_block_scales = true;
};

/// Without zero points and with one scale for each block. Eight weights take three (INT8) or seven
/// (FP8) instructions, half of what Int4To8 takes.
template <class T>
struct SymmetricInt4To8 : FormatDefaults {
  using Element = T;
  static constexpr int slabs = 1;
  static constexpr int block_code_bytes = nibble_code_bytes;
  static constexpr int promote_steps = block_spans;

  class Block {
   public:
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {}

    TURNOUT_DEVICE Fragment<T> operand(int step) const {
      Fragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t codes = reader_.codes(step * 2 + i / 2);
        if constexpr (is_integer) {  // Sixteen times the value.
          fragment.registers.word[i] = (codes << (1 - i % 2) * 4 & 0xF0F0F0F0) ^ 0x80808080;
        } else {  // See `sign_code`. The E4M3 bytes 0 to 16 are those numbers over 512.
          const uint32_t nibbles = codes >> i % 2 * 4;
          fragment.registers.word[i] = (nibbles & 0x01010101) * 0x81 + (nibbles & 0x0F0F0F0F);
        }
      }
      return fragment;
    }

    TURNOUT_DEVICE tile::FloatPair scale(int /*step*/) const {
      constexpr float unit = is_integer ? 1.0F / 16 : 256.0F;
      const tile::FloatPair scales = reader_.scales(0);
      return {scales.low * unit, scales.high * unit};
    }

   private:
    static constexpr bool is_integer = tile::same_type<T, tile::s8>;

    BlockReader reader_;
  };
};

}  // namespace turnout::cuda
