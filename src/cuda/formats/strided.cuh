// BF16 and FP16 weights that were never packed. They reach the tensor cores through registers,
// because ldmatrix takes an address for each row and can transpose, and so undoes any of their
// layouts.
#pragma once

#include "cuda/formats/dequantizer.cuh"
#include "cuda/weights/strided.h"

namespace turnout::cuda {

template <class T, bool Transposed>
struct Strided : DequantizedTo16<T> {
  static constexpr int slabs = 1;
  static constexpr bool has_factors = false;
  static constexpr bool is_strided = true;
  static constexpr bool is_transposed = Transposed;

  class Block {
   public:
    Block() = default;

    /// Lane 8m + r gives row r of matrix m. Odd matrices are the thread's second row, and the last
    /// two are the step's later eight inputs.
    TURNOUT_DEVICE Block(tile::SharedAddress block, const GroupReading& reading, int thread) {
      using Swizzled = SwizzledTile<T>;
      const int warp = thread >> 5;
      const int half = thread >> 3 & 1;
      const int later = thread >> 4 & 1;
      const int r = thread & 7;
      if constexpr (Transposed) {
        const int input = later * 8 + r;
        const int narrow = half * half_block_bytes + input * 64 + (warp ^ r >> 1) * 16;
        const int wide = Swizzled::offset(input, warp * 32 + half * 16);
        first_ = block + (reading.has_halves ? narrow : wide);
        step_bytes_ = reading.has_halves ? 16 * 64 : 16 * tile::slab_bytes;
      } else {
        const int row = reading.has_halves ? half * 32 + warp * 8 : warp * 16 + half * 8;
        first_ = block + row * tile::slab_bytes + Swizzled::offset(r, later * 16);
      }
    }

    TURNOUT_DEVICE Fragment<T> operand(int step) const {
      if constexpr (Transposed) {
        return {ptx::ldmatrix_transposed(first_ + step * step_bytes_)};
      } else {
        return {ptx::ldmatrix(first_ ^ step * step_bytes)};
      }
    }

   private:
    tile::SharedAddress first_;
    int step_bytes_ = 0;  ///< Only if transposed.
  };
};

}  // namespace turnout::cuda
