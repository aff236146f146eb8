// A dequantizer turns one format's codes, as weights/layout.h packs them, into tensor-core
// fragments. It fixes the format's arithmetic, and so the result's bits. It holds no tuning: a
// kernel family adds its own, and the two together are the `Policy` of a kernel.
#pragma once

#include <concepts>

#include "cuda/common/device.cuh"
#include "cuda/weights/layout.h"

namespace turnout::cuda {

struct FormatDefaults {
  /// False for a weight that needs no dequantizer, because the tensor cores read it as it is.
  static constexpr bool in_registers = true;
  /// The steps after which partial sums are scaled and added to FP32 accumulators, which is called
  /// promotion. With 0, the tensor cores accumulate along all of K.
  static constexpr int promote_steps = 0;
  /// Whether tokens have scales in each block: one for each promotion.
  static constexpr bool has_block_scales = false;
  static constexpr int block_code_bytes = code_bytes;
  /// Whether the layout may have a factor for each channel. If not, all have `fixed_factor`.
  static constexpr bool has_factors = true;
  static constexpr float fixed_factor = 1.0F;
  /// Whether blocks come from a weight that was never packed, and if so, whether its outputs
  /// are contiguous and not its inputs.
  static constexpr bool is_strided = false;
  static constexpr bool is_transposed = false;
  /// A kernel family that has only mma.sync says so here.
  static constexpr bool has_wgmma = true;
  /// A format that the decode kernel should run beside this one.
  using Companion = void;
};

/// `Element` is the tensor cores' type, and a block of tokens has `slabs` times 128 bytes of it. A
/// `Block` is one thread's view of a block of weights in shared memory. A step is 32 bytes of K.
// clang-format off
template <class F>
concept Dequantizer = std::derived_from<F, FormatDefaults> && F::in_registers && (F::slabs > 0) &&
    requires(const typename F::Block block, tile::SharedAddress address, GroupReading groups) {
      { typename F::Block(address, groups, /*thread=*/0) };
      { block.operand(/*step=*/0) } -> std::same_as<Fragment<typename F::Element>>;
      requires F::promote_steps == 0 || requires { tile::FloatPair(block.scale(/*step=*/0)); };
    };
// clang-format on

/// What the dequantizers for 16-bit activations share.
template <class T, int CodeBytes = code_bytes>
struct DequantizedTo16 : FormatDefaults {
  using Element = T;
  static constexpr int block_code_bytes = CodeBytes;
  static constexpr int slabs = 2;
};

/// A thread's reads from one block in shared memory.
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

  /// The same for 16-bit scales, of any group size.
  TURNOUT_DEVICE uint32_t narrow_scales(int span) const {
    return read<uint32_t>(groups_->scale_offsets[span] + pair() * 4);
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
  TURNOUT_DEVICE uint32_t stored_zeros(int span) const {
    return read<uint16_t>(groups_->zero_offsets[span] + pair() * 2);
  }

  /// The same, or the format's own zero where none are stored.
  TURNOUT_DEVICE uint32_t zeros(int span) const {
    return ptx::and_or(stored_zeros(span), groups_->zero_mask, groups_->fixed_zeros);
  }

  template <class T>
  TURNOUT_DEVICE T read(int offset) const {
    return *ptx::shared_pointer<const T>(block_ + offset);
  }

  TURNOUT_DEVICE int thread() const { return thread_; }

 private:
  TURNOUT_DEVICE int pair() const { return thread_ >> 2; }

  tile::SharedAddress block_;
  const GroupReading* groups_;
  int thread_;
};

/// The value for fragment word `word`, from a pair with one for each of the thread's rows.
TURNOUT_DEVICE uint32_t for_row_of(int word, uint32_t pair) {
  return word % 2 == 0 ? ptx::repeat_half<0>(pair) : ptx::repeat_half<1>(pair);
}

template <class Policy>
inline constexpr bool has_mma_sync = Policy::in_registers &&
                                     (Policy::Element::bytes == 2 || !Policy::has_wgmma);

/// How many scales a token has in a block.
template <class Policy>
inline constexpr int token_groups = Policy::has_block_scales
                                        ? slab_steps / (Policy::promote_steps > 0
                                                            ? Policy::promote_steps
                                                            : 1)
                                        : 0;

/// Whether an expert's inner values are FP32, as `inner_type` says.
template <class Policy>
inline constexpr bool has_wide_inner =
    tile::same_type<typename Policy::Element, tile::f16> || token_groups<Policy> > 1;

/// The operands of two consecutive steps, for mma.sync. `= {}` makes steps that add nothing.
///
/// With few tokens, a lone warpgroup's wgmma falls behind its SM's share of the memory bandwidth.
/// mma.sync gives the same bits, and the compiler interleaves it with the dequantization.
template <class Element, int Width>
struct StepPair {
  Fragment<Element> weights[2];
  tile::Quad tokens[Width / 8];

  /// Lane 8p + t gives the address of the steps' 16-byte part p of token t. Further groups of
  /// eight tokens follow as in a SwizzledTile.
  template <class Block>
  TURNOUT_DEVICE void read(const Block& block, int first_step, tile::SharedAddress token_part) {
#pragma unroll
    for (int group = 0; group < Width / 8; ++group) {
      tokens[group] = ptx::ldmatrix(token_part + group * 8 * tile::slab_bytes);
    }
    weights[0] = block.operand(first_step);
    weights[1] = block.operand(first_step + 1);
  }

  template <int Columns>
  TURNOUT_DEVICE void add_to(Accumulator<float, Columns>& accumulator) const {
#pragma unroll
    for (int i = 0; i < Width / 4; ++i) {
      const int step = i / (Width / 8);
      const int group = i % (Width / 8);
      ptx::mma<Element>(accumulator.value + 4 * group, weights[step].registers,
                        tokens[group].word[2 * step], tokens[group].word[2 * step + 1]);
    }
  }
};

}  // namespace turnout::cuda
