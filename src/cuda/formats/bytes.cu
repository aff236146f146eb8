// INT8 and FP8 weights with 16-bit activations. A weight is scaled in FP32 and rounded once.
#include "cuda/formats/block_reader.cuh"
#include "cuda/gemm/kernel.cuh"

namespace turnout::cuda {
namespace {

template <class T, class Code>
struct Bytes : UnpackedTo16<T> {
  static constexpr int wide_width = 128;

  class Block {
   public:
    Block() = default;
    TURNOUT_DEVICE Block(tile::SharedAddress block, const BlockLayout& layout, int thread)
        : reader_(block, layout, thread) {
#pragma unroll
      for (int span = 0; span < block_spans; ++span) {
        const bool is_new = span == 0 || (is_integer && layout.groups > 1);
        scales_[span] = is_new ? reader_.scales(reader_.group_of(span)) : scales_[0];
      }
    }

    TURNOUT_DEVICE tile::Fragment<T> operand(int step) const {
      const int span = step / 2;
      const auto codes = reader_.codes<4>(span);
      const uint32_t zeros = is_integer ? reader_.zeros(reader_.group_of(span), 0x80) : 0;
      tile::Fragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const tile::FloatPair pair = decode(codes.word[step % 2 * 2 + i / 2], zeros, i % 2);
        const float scale = i % 2 == 0 ? scales_[span].low : scales_[span].high;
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
    tile::FloatPair scales_[block_spans];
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
