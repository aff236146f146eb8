// Weights that need no dequantizer, because wgmma reads them from shared memory as they are: BF16
// and FP16, and INT8 or FP8 with 8-bit activations (W8A8).
#include "cuda/sm90/instances/kernels_of.cuh"
#include "cuda/weights/panel_tile.h"

namespace turnout::cuda::sm90 {
namespace {

template <class T, bool BlockScales = false>
struct Passthrough : FormatDefaults {
  using Element = T;
  static constexpr int slabs = 1;
  static constexpr bool in_registers = false;
  static constexpr int promote_steps = tile::same_type<T, tile::e4m3> ? slab_steps : 0;
  static constexpr bool has_block_scales = BlockScales;
  static constexpr bool has_factors = T::bytes == 1 && !BlockScales;

  class Block {
   public:
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& /*groups*/, int /*thread*/)
        : codes_{within_cta(block)} {
      if constexpr (BlockScales) {
        scale_ = *ptx::shared_pointer<const tile::FloatPair>(block + code_bytes);
      }
    }

    TURNOUT_DEVICE Descriptor<T> operand(int step) const { return codes_.step(step); }
    TURNOUT_DEVICE tile::FloatPair scale(int /*step*/) const { return scale_; }

   private:
    PanelTile<T> codes_;
    tile::FloatPair scale_ = {1.0F, 1.0F};
  };
};

/// Sums each block from zero, as router.h says.
template <class T>
struct SplitInputs : Passthrough<T> {
  static constexpr int promote_steps = slab_steps;
};

}  // namespace

GemmKernels router_kernels(DType tokens) {
  constexpr KernelTuning tuning = {.decodes = false};
  return tokens == DType::bfloat16 ? kernels_of<SplitInputs<tile::bf16>, tuning>()
                                   : kernels_of<SplitInputs<tile::f16>, tuning>();
}

GemmKernels passthrough_kernels(DType code, bool block_scales) {
  constexpr KernelTuning wide = {.wide_width = 160};
  if (code == DType::bfloat16) return kernels_of<Passthrough<tile::bf16>, wide>();
  if (code == DType::float16) return kernels_of<Passthrough<tile::f16>, wide>();
  if (code == DType::int8) return kernels_of<Passthrough<tile::s8>, wide>();
  return block_scales ? kernels_of<Passthrough<tile::e4m3, true>, KernelTuning{}>()
                      : kernels_of<Passthrough<tile::e4m3>, KernelTuning{}>();
}

}  // namespace turnout::cuda::sm90
