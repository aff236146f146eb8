// A thread's reads from one block in shared memory, for the policies that unpack in registers.
#pragma once

#include "cuda/layout.h"
#include "turnout/tile/ptx/arithmetic.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/register_tile.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

/// What the policies that unpack into 16-bit fragments share.
template <class T>
struct UnpackedTo16 {
  using Element = T;
  static constexpr int slabs = 2;
  static constexpr bool in_registers = true;
  static constexpr int promote_steps = 0;
  static constexpr bool has_block_scales = false;
};

class BlockReader {
 public:
  BlockReader() = default;
  TURNOUT_DEVICE BlockReader(tile::SharedAddress block, const BlockLayout& layout, int thread)
      : block_(block), layout_(&layout), thread_(thread) {}

  template <int Words>
  struct alignas(4 * Words) Span {
    uint32_t word[Words];
  };

  /// Consecutive lanes read consecutive pieces, so no two meet in a bank.
  template <int Words>
  TURNOUT_DEVICE Span<Words> codes(int span) const {
    return read<Span<Words>>((span * tile::warpgroup_threads + thread_) * Words * 4);
  }

  TURNOUT_DEVICE int group_of(int span) const { return span * layout_->groups / block_spans; }

  /// The stored scales of the thread's two rows.
  template <class Pair>
  TURNOUT_DEVICE Pair raw_scales(int group) const {
    return read<Pair>(layout_->scale_at(group, thread_ / 4));
  }

  TURNOUT_DEVICE tile::FloatPair scales(int group) const {
    if (layout_->scale_offset == 0) return {1.0F, 1.0F};
    if (layout_->scale_type == DType::float32) return raw_scales<tile::FloatPair>(group);
    const auto pair = raw_scales<uint32_t>(group);
    return layout_->scale_type == DType::bfloat16 ? ptx::widen_pair<tile::bf16>(pair)
                                                  : ptx::widen_pair<tile::f16>(pair);
  }

  /// The zero points of the thread's two rows, a byte each.
  TURNOUT_DEVICE uint32_t zeros(int group, uint32_t otherwise) const {
    return layout_->zero_offset == 0 ? otherwise * 0x0101
                                     : read<uint16_t>(layout_->zero_at(group, thread_ / 4));
  }

 private:
  template <class T>
  TURNOUT_DEVICE T read(int offset) const {
    return *ptx::shared_pointer<const T>(block_ + offset);
  }

  tile::SharedAddress block_;
  const BlockLayout* layout_;
  int thread_;
};

/// The value for fragment word `word`, from a pair with one for each of the thread's rows.
TURNOUT_DEVICE uint32_t for_row_of(int word, uint32_t pair) {
  return word % 2 == 0 ? ptx::repeat_half<0>(pair) : ptx::repeat_half<1>(pair);
}

}  // namespace turnout::cuda
