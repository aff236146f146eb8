// The commonest INT4: no zero points, groups of 128, and bfloat16 scales and activations. It
// unpacks eight weights in nine instructions, where formats/int4.cu takes fifteen for the same
// bits.
#include "cuda/formats/block_reader.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda {
namespace {

/// The low eight bits of a bfloat16 count in steps of 2^-133, so either nibble of a byte is a
/// number as it stands. Eight times a scale is exact, so one fused multiply-add rounds only once.
/// Weights enter the product 2^40 too small, which keeps their scales finite.
struct SymmetricInt4 : UnpackedTo16<tile::bf16> {
  static constexpr int wide_width = 160;
  static constexpr int chunk_blocks = 2;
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

    TURNOUT_DEVICE tile::Fragment<Element> operand(int step) const {
      const uint32_t codes = reader_.codes(step);
      tile::Fragment<Element> fragment;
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

}  // namespace

GemmKernels symmetric_int4_kernels() { return kernels_of<SymmetricInt4>(); }

}  // namespace turnout::cuda
