// Weights that the tensor cores take as they are: BF16 and FP16, and INT8 or FP8 with 8-bit
// activations (W8A8).
#pragma once

#include "cuda/formats/dequantizer.cuh"
#include "cuda/weights/panel_tile.h"

namespace turnout::cuda {

template <class T, bool BlockScales>
struct Passthrough : FormatDefaults {
  using Element = T;
  static constexpr int slabs = 1;
  static constexpr int promote_steps = tile::same_type<T, tile::e4m3> ? slab_steps : 0;
  static constexpr bool has_block_scales = BlockScales;
  static constexpr bool has_factors = T::bytes == 1 && !BlockScales;

  static TURNOUT_DEVICE tile::FloatPair scales_of(tile::SharedAddress block) {
    if constexpr (BlockScales) {
      return *ptx::shared_pointer<const tile::FloatPair>(block + code_bytes);
    } else {
      return {1.0F, 1.0F};
    }
  }

  class Block {
   public:
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& /*groups*/, int thread)
        : address_(block + PanelTile<T>::offset(thread / 32 * 16 + thread % 16, thread & 16)),
          scales_(scales_of(block)) {}

    TURNOUT_DEVICE Fragment<T> operand(int step) const {
      return {ptx::ldmatrix(address_ + PanelTile<T>::offset(0, step * step_bytes))};
    }

    TURNOUT_DEVICE tile::FloatPair scale(int /*step*/) const { return scales_; }

   private:
    tile::SharedAddress address_;
    tile::FloatPair scales_;
  };
};

/// Sums each block from zero, as router.h says.
template <class T>
struct SplitInputs : Passthrough<T, false> {
  static constexpr int promote_steps = slab_steps;
};

}  // namespace turnout::cuda
