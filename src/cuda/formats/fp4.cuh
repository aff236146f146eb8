// FP4 (E2M1) weights with 16-bit activations (W4A16), and an E8M0 scale for each 32 inputs or an
// E4M3 scale for each 16. With no instruction that converts FP4, a code's bits are dropped into the
// low exponent bits of a 16-bit float, and the scale makes up the difference.
#pragma once

#include "core/formats.h"
#include "cuda/formats/dequantizer.cuh"

namespace turnout::cuda {

template <class T, ScaleKind Kind>
struct Fp4 : DequantizedTo16<T, nibble_code_bytes> {
  class Block {
   public:
    Block() = default;
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {}

    TURNOUT_DEVICE Fragment<T> operand(int step) const {
      const uint32_t codes = reader_.codes(step);
      const uint32_t scales = Kind == ScaleKind::e8m0 ? e8m0_scales(step / 2) : e4m3_scales(step);
      Fragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t pair = take_fp4_pair(codes, i);
        // FP16 wants the same bits three places up, where they are the value times 2^-14.
        if constexpr (!is_bf16) pair = pair * 9 & 0x8E008E00;
        fragment.registers.word[i] = ptx::multiply_pair<T>(pair, for_row_of(i, scales));
      }
      return fragment;
    }

   private:
    static constexpr bool is_bf16 = tile::same_type<T, tile::bf16>;

    TURNOUT_DEVICE uint32_t e8m0_scales(int group) const {
      const uint32_t powers = ptx::permute(reader_.nibble_scales<uint16_t>(group), 0, 0x4140) << 7;
      if constexpr (is_bf16) {
        return powers;
      } else {
        const tile::FloatPair wide = ptx::widen_pair<tile::bf16>(powers);
        return ptx::narrow_pair<T>(wide.low * 0x1p-112F, wide.high * 0x1p-112F);
      }
    }

    TURNOUT_DEVICE uint32_t e4m3_scales(int group) const {
      constexpr float lift = (is_bf16 ? 0x1p126F : 0x1p14F) / e4m3_scale_headroom;
      const tile::FloatPair wide =
          ptx::widen_pair<tile::f16>(ptx::widen_e4m3_pair(reader_.nibble_scales<uint16_t>(group)));
      return ptx::narrow_pair<T>(wide.low * lift, wide.high * lift);
    }

    BlockReader reader_;
  };
};

}  // namespace turnout::cuda
