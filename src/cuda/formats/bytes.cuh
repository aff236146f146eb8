// INT8 and FP8 weights with 16-bit activations (W8A16). A weight is scaled in FP32 and rounded
// once.
#pragma once

#include "cuda/formats/dequantizer.cuh"

namespace turnout::cuda {

template <class T, class Code>
struct Bytes : DequantizedTo16<T> {
  class Block {
   public:
    Block() = default;
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {
      if constexpr (!is_integer) scales_ = reader_.scales(0);
    }

    TURNOUT_DEVICE Fragment<T> operand(int step) const {
      const tile::FloatPair scales = is_integer ? reader_.scales(step / 2) : scales_;
      const uint32_t zeros = is_integer ? reader_.zeros(step / 2) : 0;
      Fragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const tile::FloatPair pair = decode(reader_.codes(step * 2 + i / 2), zeros, i % 2);
        const float scale = i % 2 == 0 ? scales.low : scales.high;
        fragment.registers.word[i] = ptx::narrow_pair<T>(pair.low * scale, pair.high * scale);
      }
      return fragment;
    }

   private:
    static constexpr bool is_integer = tile::same_type<Code, tile::s8>;

    /// 2^23 plus byte `index`. INT8 codes and zero points are packed with 128 added.
    static TURNOUT_DEVICE float raised(uint32_t bytes, int index) {
      return __uint_as_float(ptx::permute(bytes, 0x4B000000, 0x7440 + index));
    }

    static TURNOUT_DEVICE tile::FloatPair decode(uint32_t codes, uint32_t zeros, int half) {
      if constexpr (is_integer) {
        const float zero = raised(zeros, half);
        return {raised(codes, 2 * half) - zero, raised(codes, 2 * half + 1) - zero};
      } else {
        return ptx::widen_pair<tile::f16>(
            ptx::widen_e4m3_pair(static_cast<uint16_t>(codes >> 16 * half)));
      }
    }

    BlockReader reader_;
    tile::FloatPair scales_ = {};
  };
};

}  // namespace turnout::cuda
