// INT4 weights with 16-bit activations.
#include "cuda/formats/block_reader.cuh"
#include "cuda/gemm/kernel.cuh"

namespace turnout::cuda {
namespace {

/// A nibble masked into the mantissa of 128 (1,024 in FP16) reads as that number plus the code.
/// Subtracting the zero point is then exact, and only the product with the scale rounds; one fused
/// multiply-add would shift a whole group by up to half a step.
template <class T>
struct Int4 : UnpackedTo16<T> {
  static constexpr int wide_width = 160;

  class Block {
   public:
    Block() = default;
    TURNOUT_DEVICE Block(tile::SharedAddress block, const BlockLayout& layout, int thread)
        : reader_(block, layout, thread) {
      const bool native = layout.scale_type == (is_bf16 ? DType::bfloat16 : DType::float16);
      if (native && layout.groups == 1) {
        const auto scales = reader_.raw_scales<uint32_t>(0);
        const uint32_t zeros = zero_pair(0);
        fill([&](int) { return scales; }, [&](int) { return zeros; });
      } else if (native) {
        fill([&](int group) { return reader_.raw_scales<uint32_t>(group); },
             [&](int group) { return zero_pair(group); });
      } else {
        fill([&](int group) { return narrowed_scales(group); },
             [&](int group) { return zero_pair(group); });
      }
    }

    TURNOUT_DEVICE tile::Fragment<T> operand(int step) const {
      const int span = step / 2;
      const uint32_t codes = reader_.codes<2>(span).word[step % 2];
      tile::Fragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t raised = ptx::and_or(codes >> 4 * i, 0x000F000F, base);
        const uint32_t centred = ptx::subtract_pair<T>(raised, for_row_of(i, zeros_[span]));
        fragment.registers.word[i] = ptx::multiply_pair<T>(centred, for_row_of(i, scales_[span]));
      }
      return fragment;
    }

   private:
    static constexpr bool is_bf16 = tile::same_type<T, tile::bf16>;
    static constexpr uint32_t base = is_bf16 ? 0x43004300 : 0x64006400;

    TURNOUT_DEVICE uint32_t zero_pair(int group) const {
      return ptx::permute(reader_.zeros(group, 8), base, 0x5150);
    }

    TURNOUT_DEVICE uint32_t narrowed_scales(int group) const {
      const tile::FloatPair scales = reader_.scales(group);
      return ptx::narrow_pair<T>(scales.low, scales.high);
    }

    template <class Scales, class Zeros>
    TURNOUT_DEVICE void fill(Scales scales, Zeros zeros) {
#pragma unroll
      for (int span = 0; span < block_spans; ++span) {
        scales_[span] = scales(reader_.group_of(span));
        zeros_[span] = zeros(reader_.group_of(span));
      }
    }

    BlockReader reader_;
    uint32_t scales_[block_spans];
    uint32_t zeros_[block_spans];
  };
};

}  // namespace

GemmKernels int4_kernels(DType tokens) {
  return tokens == DType::bfloat16 ? kernels_of<Int4<tile::bf16>>() : kernels_of<Int4<tile::f16>>();
}

}  // namespace turnout::cuda
