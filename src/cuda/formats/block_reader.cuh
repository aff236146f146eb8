// A thread's reads from one block in shared memory, for the policies that unpack in registers.
#pragma once

#include "cuda/formats/policy.h"
#include "cuda/sm90/params.h"
#include "turnout/tile/ptx/arithmetic.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/register_tile.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

/// What the policies that unpack into 16-bit fragments share.
template <class T>
struct UnpackedTo16 : PolicyDefaults {
  using Element = T;
  static constexpr int slabs = 2;
  static constexpr bool in_registers = true;
};

class BlockReader {
 public:
  BlockReader() = default;
  TURNOUT_DEVICE BlockReader(tile::SharedAddress block, const GroupReading& groups, int thread)
      : block_(block), groups_(&groups), thread_(thread) {}

  /// One of the thread's words of codes. Its neighbour comes with the same load.
  TURNOUT_DEVICE uint32_t codes(int word) const {
    return static_cast<uint32_t>(read<uint64_t>(code_word_at(thread_, word / 2 * 2)) >>
                                 word % 2 * 32);
  }

  /// The stored scales of the thread's two rows, where their place is known when compiling.
  template <class Pair>
  TURNOUT_DEVICE Pair nibble_scales(int group) const {
    constexpr int size = sizeof(Pair);
    constexpr BlockLayout layout = {.scale_offset = nibble_code_bytes, .scale_pair_bytes = size};
    return read<Pair>(layout.scale_at(group, pair()));
  }

  TURNOUT_DEVICE tile::FloatPair scales(int span) const {
    const int offset = groups_->scale_offsets[span] + pair() * groups_->pair_bytes;
    const auto first = read<uint32_t>(offset);
    const auto second = read<uint32_t>(offset + groups_->second_word);
    const tile::FloatPair halves = ptx::widen_pair<tile::f16>(first);
    const uint32_t one = __float_as_uint(1.0F);
    const float low = __uint_as_float(ptx::permute(first, one, groups_->selectors[0]));
    const float high = __uint_as_float(ptx::permute(second, one, groups_->selectors[1]));
    return {groups_->is_float16 ? halves.low : low, groups_->is_float16 ? halves.high : high};
  }

  /// The zero points of the thread's two rows, a byte each.
  TURNOUT_DEVICE uint32_t zeros(int span) const {
    return ptx::and_or(read<uint16_t>(groups_->zero_offsets[span] + pair() * 2), groups_->zero_mask,
                       groups_->fixed_zeros);
  }

 private:
  TURNOUT_DEVICE int pair() const { return thread_ >> 2; }

  template <class T>
  TURNOUT_DEVICE T read(int offset) const {
    return *ptx::shared_pointer<const T>(block_ + offset);
  }

  tile::SharedAddress block_;
  const GroupReading* groups_;
  int thread_;
};

/// The value for fragment word `word`, from a pair with one for each of the thread's rows.
TURNOUT_DEVICE uint32_t for_row_of(int word, uint32_t pair) {
  return word % 2 == 0 ? ptx::repeat_half<0>(pair) : ptx::repeat_half<1>(pair);
}

}  // namespace turnout::cuda
