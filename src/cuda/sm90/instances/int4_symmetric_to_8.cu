// INT4 without zero points and with one scale a block, for INT8 or FP8 activations. Eight weights
// unpack in three or seven instructions, half of what formats/int4_to_8.cu takes.
#include "cuda/formats/block_reader.cuh"
#include "cuda/sm90/instances/kernels_of.cuh"

namespace turnout::cuda {
namespace {

template <class T>
struct SymmetricInt4To8 : PolicyDefaults {
  using Element = T;
  static constexpr int slabs = 1;
  static constexpr bool in_registers = true;
  static constexpr int promote_steps = block_spans;
  static constexpr int wide_width = 144;
  static constexpr int chunk_blocks = 2;

  class Block {
   public:
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& groups, int thread)
        : reader_(block, groups, thread) {}

    TURNOUT_DEVICE tile::Fragment<T> operand(int step) const {
      tile::Fragment<T> fragment;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t codes = reader_.codes(step * 2 + i / 2);
        if constexpr (is_integer) {  // Sixteen times the value.
          fragment.registers.word[i] = (codes << (1 - i % 2) * 4 & 0xF0F0F0F0) ^ 0x80808080;
        } else {  // See `sign_code`. The E4M3 bytes 0 to 16 are those numbers over 512.
          const uint32_t nibbles = codes >> i % 2 * 4;
          fragment.registers.word[i] = (nibbles & 0x01010101) * 0x81 + (nibbles & 0x0F0F0F0F);
        }
      }
      return fragment;
    }

    TURNOUT_DEVICE tile::FloatPair scale(int /*step*/) const {
      constexpr float unit = is_integer ? 1.0F / 16 : 256.0F;
      const tile::FloatPair scales = reader_.scales(0);
      return {scales.low * unit, scales.high * unit};
    }

   private:
    static constexpr bool is_integer = tile::same_type<T, tile::s8>;

    BlockReader reader_;
  };
};

}  // namespace

GemmKernels symmetric_int4_to_8_kernels(DType tokens) {
  return tokens == DType::int8 ? kernels_of<SymmetricInt4To8<tile::s8>>()
                               : kernels_of<SymmetricInt4To8<tile::e4m3>>();
}

}  // namespace turnout::cuda
