// GGUF's integer codes of 4, 5 and 6 bits with 16-bit activations: Q4_0, Q4_1 and Q4_K; Q5_0, Q5_1
// and Q5_K; and Q6_K.
//
// Four lanes have the same two rows, and a block has four spans. So each lane works out one span's
// slopes and offsets, in FP32 and for any of the types, and shuffles hand them round. Codes become
// numbers as in GroupedInt4.
#pragma once

#include <type_traits>

#include "cuda/formats/dequantizer.cuh"

namespace turnout::cuda {

template <class T, int Bits>
struct GgufCodes : DequantizedTo16<T, code_bytes / 8 * Bits> {
  static constexpr bool is_bf16 = tile::same_type<T, tile::bf16>;
  static constexpr bool has_factors = false;
  static constexpr float fixed_factor = is_bf16 ? 0x1p40F : 1.0F;
  /// As `has_q6_k_companion` tells the host.
  using Companion = std::conditional_t<(Bits < 6), GgufCodes<T, 6>, void>;

  class Block {
   public:
    Block() = default;
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {
      const GgufReading& how = groups.gguf;
      const int own = thread % 4 * how.span_stride + thread / 4 * 4;
      const tile::FloatPair scales =
          ptx::widen_pair<tile::f16>(reader_.read<uint32_t>(how.scale_offset + own));
      if constexpr (Bits == 6) {
        const auto subs = reader_.read<uint32_t>(how.sub_offset + thread * 4);
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          own_[step] = as_slopes({scales.low * signed_byte(subs, 2 * step),
                                  scales.high * signed_byte(subs, 2 * step + 1)});
        }
      } else {
        work_out_span(how, scales, reader_.read<uint32_t>(how.minimum_offset + own));
      }
    }

    TURNOUT_DEVICE Fragment<T> operand(int step) const {
      const int lane = (reader_.thread() & ~3) | step / 2;
      const uint32_t slopes = ptx::shuffle(own_[Bits == 6 ? step % 2 : 0], lane);
      uint32_t offsets = 0;
      if constexpr (Bits < 6) {
        offsets = ptx::shuffle(own_[1], lane);
      } else if constexpr (is_bf16) {
        offsets = ptx::multiply_pair<T>(slopes, (0x8000 | centre) * 0x10001);
      }
      Fragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t pair = raised_codes(step, i);
        if constexpr (!is_bf16) pair = ptx::subtract_pair<T>(pair, raised_centre(i % 2));
        fragment.registers.word[i] =
            Bits == 6 && !is_bf16
                ? ptx::multiply_pair<T>(pair, for_row_of(i, slopes))
                : ptx::multiply_add_pair<T>(pair, for_row_of(i, slopes), for_row_of(i, offsets));
      }
      return fragment;
    }

   private:
    static constexpr uint32_t centre = 1 << (Bits - 1);

    /// Where a row's codes stand in their 16 bits. Nibbles stay where they are.
    static constexpr TURNOUT_DEVICE int shift_of(int row) { return Bits == 4 ? 4 * row : 0; }

    static constexpr TURNOUT_DEVICE uint32_t base_of(int row) {
      return is_bf16 ? 0 : (0x6400 - shift_of(row) * 0x400) * 0x10001;
    }

    static constexpr TURNOUT_DEVICE uint32_t raised_centre(int row) {
      return base_of(row) | (centre << shift_of(row)) * 0x10001;
    }

    /// What a slope is multiplied by, to make up for the subnormal codes of bfloat16.
    static constexpr TURNOUT_DEVICE float lift_of(int row) {
      return is_bf16 ? 0x1p93F / static_cast<float>(1 << shift_of(row)) : 1.0F;
    }

    static TURNOUT_DEVICE uint32_t as_slopes(tile::FloatPair slopes) {
      return ptx::narrow_pair<T>(slopes.low * lift_of(0), slopes.high * lift_of(1));
    }

    static TURNOUT_DEVICE float signed_byte(uint32_t word, int index) {
      return static_cast<float>(
          static_cast<int32_t>(ptx::permute(word, 0, 0x8880 + index * 0x1111)));
    }

    /// The offsets keep the value of the central code, whatever the slopes lose in rounding.
    TURNOUT_DEVICE void work_out_span(const GgufReading& how, tile::FloatPair scales,
                                      uint32_t stored_minimums) {
      const int thread = reader_.thread();
      const uint32_t stored_subs =
          reader_.read<uint16_t>(how.sub_offset + thread * 2) |
          uint32_t{reader_.read<uint8_t>(how.sub_offset + six_bit_low_bytes + thread)} << 16;
      const uint32_t subs = ptx::and_or(stored_subs, how.sub_mask, how.fixed_subs);
      const auto sub = [&](int index) { return static_cast<float>(subs >> 6 * index & 63); };
      const tile::FloatPair minimums =
          ptx::widen_pair<tile::f16>((stored_minimums & how.minimum_mask) ^ how.minimum_signs);
      const tile::FloatPair slopes = {scales.low * sub(0), scales.high * sub(1)};
      float offsets[2] = {fmaf(slopes.low, how.centre_over_zero, minimums.low * sub(2)),
                          fmaf(slopes.high, how.centre_over_zero, minimums.high * sub(3))};
      own_[0] = as_slopes(slopes);
      if constexpr (is_bf16) {
        const tile::FloatPair rounded = ptx::widen_pair<T>(own_[0]);
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          offsets[row] = fmaf(row == 0 ? rounded.low : rounded.high,
                              -static_cast<float>(centre) / lift_of(row), offsets[row]) /
                         fixed_factor;
        }
      }
      own_[1] = ptx::narrow_pair<T>(offsets[0], offsets[1]);
    }

    /// Those of fragment word `word`, with `base_of` their row.
    TURNOUT_DEVICE uint32_t raised_codes(int step, int word) const {
      const int row = word % 2;
      const uint32_t nibbles = reader_.codes(step);
      if constexpr (Bits == 4) {
        const uint32_t mask = 0x000F000FU << shift_of(row);
        return is_bf16 ? nibbles >> word / 2 * 8 & mask
                       : ptx::and_or(nibbles >> word / 2 * 8, mask, base_of(row));
      } else {
        const int bit = high_bits_at(Bits, step, row);
        const uint32_t high = reader_.codes(nibble_words + bit / 8);
        const uint32_t moved = bit % 8 <= 4 ? high << (4 - bit % 8) : high >> (bit % 8 - 4);
        constexpr uint32_t high_mask = ((1U << Bits) - 16) * 0x01010101;
        const uint32_t bytes = ptx::and_or(nibbles >> 4 * row, 0x0F0F0F0F, moved & high_mask);
        return ptx::permute(bytes, base_of(row), 0x5250 + word / 2 * 0x101);
      }
    }

    BlockReader reader_;
    /// For this lane's span and both rows: slopes and offsets, or with six bits each step's slopes.
    uint32_t own_[2] = {};
  };
};

}  // namespace turnout::cuda
