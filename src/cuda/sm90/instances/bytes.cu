// INT8 and FP8 weights with 16-bit activations. A weight is scaled in FP32 and rounded once.
#include "cuda/formats/block_reader.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda {
namespace {

template <class T, class Code>
struct Bytes : UnpackedTo16<T> {
  static constexpr int wide_width = 128;
  static constexpr bool unpacks_lightly = false;

  class Block {
   public:
    Block() = default;
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {
      if constexpr (!is_integer) scales_ = reader_.scales(0);
    }

    TURNOUT_DEVICE tile::Fragment<T> operand(int step) const {
      const tile::FloatPair scales = is_integer ? reader_.scales(step / 2) : scales_;
      const uint32_t zeros = is_integer ? reader_.zeros(step / 2) : 0;
      tile::Fragment<T> fragment;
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

template <class T>
GemmKernels by_code(Format format) {
  return format == Format::int8 ? kernels_of<Bytes<T, tile::s8>>()
                                : kernels_of<Bytes<T, tile::e4m3>>();
}

}  // namespace

GemmKernels byte_kernels(Format format, DType tokens) {
  return tokens == DType::bfloat16 ? by_code<tile::bf16>(format) : by_code<tile::f16>(format);
}

}  // namespace turnout::cuda
