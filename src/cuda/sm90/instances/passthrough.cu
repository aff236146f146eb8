// Weights that the tensor cores read as they are: BF16, FP16, and INT8 or FP8 with 8-bit compute.
#include "cuda/sm90/instances/kernels_of.cuh"
#include "cuda/weights/panel_tile.h"

namespace turnout::cuda {
namespace {

template <class T, bool BlockScales = false>
struct InPlace : PolicyDefaults {
  using Element = T;
  static constexpr int slabs = 1;
  static constexpr bool in_registers = false;
  static constexpr int promote_steps = tile::same_type<T, tile::e4m3> ? tile::slab_steps : 0;
  static constexpr bool has_block_scales = BlockScales;
  static constexpr bool has_factors = T::bytes == 1 && !BlockScales;
  static constexpr bool unswaps = BlockScales;
  static constexpr int wide_width = promote_steps == 0 ? 160 : 128;

  class Block {
   public:
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& /*groups*/, int /*thread*/)
        : codes_{within_block(block)} {
      if constexpr (BlockScales) {
        scale_ = *ptx::shared_pointer<const tile::FloatPair>(block + code_bytes);
      }
    }

    TURNOUT_DEVICE tile::Descriptor<T> operand(int step) const { return codes_.step(step); }
    TURNOUT_DEVICE tile::FloatPair scale(int /*step*/) const { return scale_; }

   private:
    PanelTile<T> codes_;
    tile::FloatPair scale_ = {1.0F, 1.0F};
  };
};

}  // namespace

GemmKernels in_place_kernels(Format format) {
  switch (format) {
    case Format::bfloat16: return kernels_of<InPlace<tile::bf16>>();
    case Format::float16: return kernels_of<InPlace<tile::f16>>();
    case Format::int8: return kernels_of<InPlace<tile::s8>>();
    case Format::fp8: return kernels_of<InPlace<tile::e4m3>>();
    default: return kernels_of<InPlace<tile::e4m3, true>>();
  }
}

}  // namespace turnout::cuda
