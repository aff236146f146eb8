// MXFP4 and NVFP4 weights with 16-bit activations. Hopper has no FP4 conversion, so a code's bits
// are dropped into the low exponent bits of a 16-bit float, and the scale makes up the difference.
#include "cuda/formats/block_reader.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda {
namespace {

template <class T, Format Kind>
struct Fp4 : UnpackedTo16<T> {
  static constexpr int wide_width = 160;
  static constexpr int chunk_blocks = 2;
  static constexpr bool unpacks_lightly = tile::same_type<T, tile::bf16>;

  class Block {
   public:
    Block() = default;
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {}

    TURNOUT_DEVICE tile::Fragment<T> operand(int step) const {
      const uint32_t codes = reader_.codes(step);
      const uint32_t scales = Kind == Format::mxfp4 ? mx_scales(step / 2) : nv_scales(step);
      tile::Fragment<T> fragment;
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

    TURNOUT_DEVICE uint32_t mx_scales(int group) const {
      const uint32_t powers = ptx::permute(reader_.nibble_scales<uint16_t>(group), 0, 0x4140) << 7;
      if constexpr (is_bf16) {
        return powers;
      } else {
        const tile::FloatPair wide = ptx::widen_pair<tile::bf16>(powers);
        return ptx::narrow_pair<T>(wide.low * 0x1p-112F, wide.high * 0x1p-112F);
      }
    }

    TURNOUT_DEVICE uint32_t nv_scales(int group) const {
      constexpr float lift = (is_bf16 ? 0x1p126F : 0x1p14F) / nvfp4_headroom;
      const tile::FloatPair wide =
          ptx::widen_pair<tile::f16>(ptx::widen_e4m3_pair(reader_.nibble_scales<uint16_t>(group)));
      return ptx::narrow_pair<T>(wide.low * lift, wide.high * lift);
    }

    BlockReader reader_;
  };
};

template <class T>
GemmKernels by_kind(Format format) {
  return format == Format::mxfp4 ? kernels_of<Fp4<T, Format::mxfp4>>()
                                 : kernels_of<Fp4<T, Format::nvfp4>>();
}

}  // namespace

GemmKernels fp4_kernels(Format format, DType tokens) {
  return tokens == DType::bfloat16 ? by_kind<tile::bf16>(format) : by_kind<tile::f16>(format);
}

}  // namespace turnout::cuda
