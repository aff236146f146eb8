// INT4 weights with 16-bit activations.
#include "cuda/formats/block_reader.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda {
namespace {

/// A nibble masked into the mantissa of 128 (1,024 in FP16) reads as that number plus the code.
/// Subtracting the zero point is then exact, and only the product with the scale rounds; one fused
/// multiply-add would shift a whole group by up to half a step.
///
/// `Plain` means groups of 128, with scales of the activations' type.
template <class T, bool Plain>
struct Int4 : UnpackedTo16<T> {
  static constexpr int wide_width = Plain ? 160 : 128;
  static constexpr int chunk_blocks = Plain ? 2 : 1;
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

    TURNOUT_DEVICE tile::Fragment<T> operand(int step) const {
      const uint32_t codes = reader_.codes(step);
      const uint32_t scales = Plain ? scales_ : narrowed_scales(step / 2);
      const uint32_t zeros = Plain ? zeros_ : raised_zeros(step / 2);
      tile::Fragment<T> fragment;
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

template <class T>
GemmKernels by_groups(bool plain) {
  return plain ? kernels_of<Int4<T, true>>() : kernels_of<Int4<T, false>>();
}

}  // namespace

GemmKernels int4_kernels(DType tokens, const BlockLayout& block) {
  const bool plain = block.groups == 1 && block.scale_type == tokens;
  if (plain && tokens == DType::bfloat16 && block.zero_offset == 0) return symmetric_int4_kernels();
  return tokens == DType::bfloat16 ? by_groups<tile::bf16>(plain) : by_groups<tile::f16>(plain);
}

}  // namespace turnout::cuda
