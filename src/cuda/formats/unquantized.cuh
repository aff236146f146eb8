// BF16 and FP16 weights as fragments for mma.sync, for a kernel whose other weights are quantized.
#pragma once

#include "cuda/formats/dequantizer.cuh"
#include "cuda/weights/panel_tile.h"

namespace turnout::cuda {

template <class T>
struct Unquantized : FormatDefaults {
  using Element = T;
  static constexpr int slabs = 1;
  static constexpr int chunk_blocks = 1;
  static constexpr bool has_factors = false;

  class Block {
   public:
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& /*groups*/, int thread)
        : address_(block + PanelTile<T>::offset(thread / 32 * 16 + thread % 16, thread & 16)) {}

    TURNOUT_DEVICE Fragment<T> operand(int step) const {
      return {ptx::ldmatrix(address_ + PanelTile<T>::offset(0, step * step_bytes))};
    }

   private:
    tile::SharedAddress address_;
  };
};

}  // namespace turnout::cuda
