// INT4 weights with 16-bit activations (W4A16).
#pragma once

#include "cuda/formats/dequantizer.cuh"

namespace turnout::cuda {

/// For any groups and scales. A nibble masked into the mantissa of 128 (1,024 in FP16) reads as
/// that number plus the code. Subtracting the zero point is then exact, and only the product with
/// the scale rounds; one fused multiply-add would shift a whole group by up to half a step.
template <class T>
struct Int4 : DequantizedTo16<T, nibble_code_bytes> {
  class Block {
   public:
    Block() = default;
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {}

    TURNOUT_DEVICE Fragment<T> operand(int step) const {
      constexpr uint32_t base = tile::same_type<T, tile::bf16> ? 0x43004300 : 0x64006400;
      const uint32_t codes = reader_.codes(step);
      const tile::FloatPair wide = reader_.scales(step / 2);
      const uint32_t scales = ptx::narrow_pair<T>(wide.low, wide.high);
      const uint32_t zeros = ptx::permute(reader_.zeros(step / 2), base, 0x5150);
      Fragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t raised = ptx::and_or(codes >> 4 * i, 0x000F000F, base);
        const uint32_t centred = ptx::subtract_pair<T>(raised, for_row_of(i, zeros));
        fragment.registers.word[i] = ptx::multiply_pair<T>(centred, for_row_of(i, scales));
      }
      return fragment;
    }

   private:
    BlockReader reader_;
  };
};

/// The same bits for what checkpoints have: group scales of the activations' type. Eight weights
/// take 13 instructions, or 9 in bfloat16 with no zero points, where Int4 takes about 25.
///
/// Either nibble of a byte is a number where it stands, so one shift serves both rows. In FP16 the
/// low one is masked into 1,024 and the high one into 64. In bfloat16 they are subnormal, in steps
/// of 2^-133 and 2^-129, and the scales make up for all but 2^40, which keeps them finite. There,
/// eight times a scale is exact, so one fused multiply-add rounds only once.
template <class T, bool SmallGroups, bool Symmetric>
struct GroupedInt4 : DequantizedTo16<T, nibble_code_bytes> {
  static constexpr bool is_bf16 = tile::same_type<T, tile::bf16>;
  static constexpr bool has_factors = false;
  static constexpr float fixed_factor = is_bf16 ? 0x1p40F : 1.0F;
  static_assert(is_bf16 || !Symmetric);

  class Block {
   public:
    Block() = default;
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {
      if constexpr (!SmallGroups) whole_ = group(reader_.nibble_scales<uint32_t>(0), 0);
    }

    TURNOUT_DEVICE Fragment<T> operand(int step) const {
      const uint32_t codes = reader_.codes(step);
      const Group own = SmallGroups ? group(reader_.narrow_scales(step / 2), step / 2) : whole_;
      Fragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t base = (i % 2 == 0 ? bases & 0xFFFF : bases >> 16) * 0x10001;
        const uint32_t pair = masked(codes >> i / 2 * 8, 0x000F000FU << i % 2 * 4, base);
        const uint32_t slope = for_row_of(i, own.slopes);
        const uint32_t offset = for_row_of(i, own.offsets);
        fragment.registers.word[i] =
            Symmetric ? ptx::multiply_add_pair<T>(pair, slope, offset)
                      : ptx::multiply_pair<T>(ptx::subtract_pair<T>(pair, offset), slope);
      }
      return fragment;
    }

   private:
    /// A value for each of the thread's two rows. The second row has the high nibbles.
    struct Group {
      uint32_t slopes;
      uint32_t offsets;
    };

    static constexpr uint32_t bases = is_bf16 ? 0 : 0x54006400;

    static constexpr TURNOUT_DEVICE uint32_t power(int exponent) { return (127 + exponent) << 7; }

    static TURNOUT_DEVICE uint32_t masked(uint32_t word, uint32_t mask, uint32_t base) {
      return is_bf16 ? word & mask : ptx::and_or(word, mask, base);
    }

    TURNOUT_DEVICE Group group(uint32_t scales, int span) const {
      const uint32_t slopes =
          is_bf16 ? ptx::multiply_pair<T>(scales, power(133 - 40) | power(129 - 40) << 16) : scales;
      if constexpr (Symmetric) {
        return {slopes, ptx::multiply_pair<T>(scales, (0x8000 | power(3 - 40)) * 0x10001)};
      } else {
        const uint32_t zeros = is_bf16 ? reader_.stored_zeros(span) : reader_.zeros(span);
        return {slopes, masked(zeros * 0x1001, 0x00F0000F, bases)};
      }
    }

    BlockReader reader_;
    Group whole_ = {};
  };
};

}  // namespace turnout::cuda
