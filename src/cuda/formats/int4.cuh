// INT4 weights with 16-bit activations (W4A16).
#pragma once

#include "cuda/formats/dequantizer.cuh"

namespace turnout::cuda {

/// A nibble masked into the mantissa of 128 (1,024 in FP16) reads as that number plus the code.
/// Subtracting the zero point is then exact, and only the product with the scale rounds; one fused
/// multiply-add would shift a whole group by up to half a step.
///
/// `Plain` means groups of 128, with scales of the activations' type.
template <class T, bool Plain>
struct Int4 : DequantizedTo16<T> {
  static constexpr bool has_factors = !Plain;

  class Block {
   public:
    Block() = default;
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {
      if constexpr (Plain) {
        scales_ = reader_.nibble_scales<uint32_t>(0);
        zeros_ = raised_zeros(0);
      }
    }

    TURNOUT_DEVICE Fragment<T> operand(int step) const {
      const uint32_t codes = reader_.codes(step);
      const uint32_t scales = Plain ? scales_ : narrowed_scales(step / 2);
      const uint32_t zeros = Plain ? zeros_ : raised_zeros(step / 2);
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
    static constexpr uint32_t base = tile::same_type<T, tile::bf16> ? 0x43004300 : 0x64006400;

    TURNOUT_DEVICE uint32_t raised_zeros(int span) const {
      return ptx::permute(reader_.zeros(span), base, 0x5150);
    }

    TURNOUT_DEVICE uint32_t narrowed_scales(int span) const {
      const tile::FloatPair scales = reader_.scales(span);
      return ptx::narrow_pair<T>(scales.low, scales.high);
    }

    BlockReader reader_;
    uint32_t scales_ = 0;
    uint32_t zeros_ = 0;
  };
};

/// The commonest INT4: no zero points, groups of 128, and bfloat16 scales and activations. It takes
/// nine instructions for eight weights, where Int4 takes fifteen for the same bits.
///
/// The low eight bits of a bfloat16 count in steps of 2^-133, so either nibble of a byte is a
/// number as it stands. Eight times a scale is exact, so one fused multiply-add rounds only once.
/// Weights enter the GEMM 2^40 too small, which keeps their scales finite.
struct SymmetricInt4 : DequantizedTo16<tile::bf16> {
  static constexpr bool has_factors = false;
  static constexpr float fixed_factor = 0x1p40F;

  class Block {
   public:
    Block() = default;
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {
      const auto scales = reader_.nibble_scales<uint32_t>(0);
      // The second row has the high nibbles, which count sixteen-fold.
      slopes_ = ptx::multiply_pair<Element>(scales, power(133 - 40) | power(129 - 40) << 16);
      offsets_ = ptx::multiply_pair<Element>(scales, (0x8000 | power(3 - 40)) * 0x10001);
    }

    TURNOUT_DEVICE Fragment<Element> operand(int step) const {
      const uint32_t codes = reader_.codes(step);
      Fragment<Element> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragment.registers.word[i] =
            ptx::multiply_add_pair<Element>(codes >> i / 2 * 8 & 0x000F000FU << i % 2 * 4,
                                            for_row_of(i, slopes_), for_row_of(i, offsets_));
      }
      return fragment;
    }

   private:
    static constexpr TURNOUT_DEVICE uint32_t power(int exponent) { return (127 + exponent) << 7; }

    BlockReader reader_;
    uint32_t slopes_;
    uint32_t offsets_;
  };
};

}  // namespace turnout::cuda
