// Turns the blocks of a strip (strips.h) into unsigned bytes and float32 scales, by the row that
// the format has in the table.
#pragma once

#include "cpu/simd/convert.h"

namespace turnout::cpu {
namespace {

/// Whether the dot product of bytes gives sums of 16 bits, as it does without VNNI.
constexpr bool has_narrow_sums = std::is_same_v<NibblePartial, Shorts>;

/// What a kernel does with a format's operands. Several formats share one.
struct Arithmetic {
  int group;
  bool is_centred;
  bool has_minimums;
  bool has_wide_codes;  ///< Operands take all eight bits.

  /// Eight bits would saturate narrow sums, so there each nibble is an operand of its own.
  constexpr int parts() const { return has_wide_codes && has_narrow_sums ? 2 : 1; }
};

constexpr bool has_wide_codes(const GgufBlock& block) {
  return block.code == GgufCode::int8 || block.code == GgufCode::iq4;
}

/// The operand whose weight is zero, or the minimum.
constexpr int zero_operand(const GgufBlock& block) {
  if (has_wide_codes(block)) return int8_bias;
  if (block.code == GgufCode::e2m1) return 12;
  return is_complemented(block) ? block.zero - 1 : block.zero;
}

/// What `RunRecord::starts` takes off each operand, or off each high nibble. Five bits need a
/// centre to fit narrow sums even where the format has none, and its minimums then make up for
/// that.
constexpr int centre_of(const GgufBlock& block) {
  if (has_wide_codes(block)) return has_narrow_sums ? int8_bias / 16 : byte_bias;
  return block.has_minimums() && block.codes.bits() == 5 ? 15 : zero_operand(block);
}

constexpr Arithmetic arithmetic_of(const GgufBlock& block) {
  return {block.group, centre_of(block) != 0, block.has_minimums(), has_wide_codes(block)};
}

/// The scales of up to 256 inputs of a strip.
struct StripScales {
  static constexpr int inputs = 256;

  alignas(cache_line) float scales[inputs / smallest_group][half_channels];
  alignas(cache_line) float minimums[inputs / smallest_group][half_channels];
};

template <Format F>
struct StripDecoder {
  static constexpr GgufBlock block = format_info(F).gguf;

  /// A step's operands for the channels from `first` on. `run` is the address of the run's codes.
  TURNOUT_INLINE static Words whole(const std::byte* run, int step, int first) {
    const Words codes = read_codes(run + first * 4, step);
    if constexpr (is_looked_up) return Words(lookup_bytes(&table<0, 0xFF>, Bytes(codes)));
    return codes;
  }

  /// The same, but where `Arithmetic::parts` is 2, their low or high nibbles.
  TURNOUT_INLINE static Ints get(const std::byte* run, int step, int first, int part) {
    if constexpr (arithmetic_of(block).parts() == 1) return Ints(whole(run, step, first));
    const Words codes = read_codes(run + first * 4, step);
    if constexpr (!is_looked_up) return Ints(codes >> part * 4 & 0x0F0F0F0F);
    return Ints(lookup_bytes(part == 0 ? &table<0, 15> : &table<4, 15>, Bytes(codes)));
  }

  TURNOUT_INLINE static const std::byte* run_at(const std::byte* blocks, int run) {
    return blocks + run_offset(block, run);
  }

  /// The minimums are those for operands less `Centre`.
  template <int Centre>
  TURNOUT_INLINE static void read_scales(StripScales& out, const std::byte* blocks, int inputs) {
    for (int index = 0; index < inputs / block.inputs; ++index) {
      const std::byte* stored = blocks + index * block.bytes * half_channels;
      TURNOUT_KEEP_LOOP
      for (int first = 0; first < half_channels; first += lanes) {
        const Floats block_scale = read_block_scale(stored, first);
        const Floats block_minimum = read_half(stored, block.minimum_offset, first);
        TURNOUT_UNROLL
        for (int group = 0; group < groups; ++group) {
          Floats scale = block_scale;
          Floats minimum = block_minimum;
          if constexpr (block.scale == GgufScale::e4m3) scale = read_e4m3(stored, group, first);
          if constexpr (block.sub_scales != SubScales::none) {
            scale *= read_sub_scale(stored + first, group);
            if constexpr (block.has_minimums()) {
              minimum = -minimum * read_sub_scale(stored + first, groups + group);
            }
          }
          store(out.scales[index * groups + group] + first, scale);
          if constexpr (block.has_minimums()) {
            if constexpr (Centre != 0) minimum = multiply_add(scale, splat(float{Centre}), minimum);
            store(out.minimums[index * groups + group] + first, minimum);
          }
        }
      }
    }
  }

 private:
  static constexpr int groups = block.groups();
  static constexpr bool is_looked_up = block.code == GgufCode::e2m1 || block.code == GgufCode::iq4;

  template <int Shift, int Mask>
  static constexpr std::array<uint8_t, 16> table = [] {
    std::array<uint8_t, 16> operands{};
    for (size_t i = 0; i < operands.size(); ++i) {
      const int8_t value = block.code == GgufCode::iq4 ? iq4_values[i] : doubled_e2m1[i];
      operands[i] = static_cast<uint8_t>((value + zero_operand(block)) >> Shift & Mask);
    }
    return operands;
  }();

  /// A step's `Bits` bits from their lines, moved up to bit `To` of each byte.
  template <int Bits, int To>
  TURNOUT_INLINE static Words read_plane(const std::byte* lines, int step) {
    const auto line = load<Words>(lines + step * Bits / 8 * line_bytes);
    if constexpr (Bits == 8) return line;
    const int from = step * Bits % 8;
    return (from > To ? line >> (from - To) : line << (To - from)) &
           (((1U << Bits) - 1) << To) * 0x01010101U;
  }

  TURNOUT_INLINE static Words read_codes(const std::byte* lines, int step) {
    constexpr int low_bits = block.codes.low.bits;
    const Words low = read_plane<low_bits, 0>(lines, step);
    if constexpr (block.codes.high.bits == 0) {
      return low;
    } else {
      return low | read_plane<block.codes.high.bits, low_bits>(lines + low_bits * line_bytes, step);
    }
  }

  TURNOUT_INLINE static Floats read_half(const std::byte* stored, int offset, int first) {
    return load_fp16(stored + offset * half_channels + first * 2);
  }

  /// E2M1 operands are twice their values.
  TURNOUT_INLINE static Floats read_block_scale(const std::byte* stored, int first) {
    if constexpr (block.scale == GgufScale::e8m0) return load_e8m0(stored + first) * 0.5F;
    const Floats scale = read_half(stored, block.scale_offset, first);
    return is_complemented(block) ? -scale : scale;
  }

  TURNOUT_INLINE static Floats read_e4m3(const std::byte* stored, int group, int first) {
    const std::byte* codes = stored + group * half_channels + first;
    return load_bytes(codes) == 0x7F ? Floats{} : absolute(load_e4m3(codes)) * 128.0F;
  }

  /// `stored` has moved on to the first channel.
  TURNOUT_INLINE static Ints read_byte(const std::byte* stored, int offset) {
    return load_bytes(stored + offset * half_channels);
  }

  TURNOUT_INLINE static Ints read_bits(const std::byte* stored, const BitPlane& plane, int index) {
    return read_byte(stored, plane.byte_of(index)) >> plane.shift_of(index) &
           static_cast<int>(plane.mask());
  }

  TURNOUT_INLINE static Floats read_sub_scale(const std::byte* stored, int index) {
    constexpr int offset = block.subs.low.offset;
    if constexpr (block.sub_scales == SubScales::int8) {
      return to_floats((read_byte(stored, offset + index) ^ 128) - 128);
    } else if constexpr (block.sub_scales == SubScales::six_bits) {
      const int kind = index / 8;
      const Ints early = read_byte(stored, offset + kind * 4 + index % 4);
      if (index % 8 < 4) return to_floats(early & 63);
      const Ints nibbles = read_byte(stored, offset + 8 + index % 4);
      return to_floats((kind == 0 ? nibbles & 15 : nibbles >> 4) | (early >> 2 & 0x30));
    } else {
      Ints value = read_bits(stored, block.subs.low, index);
      if constexpr (block.subs.high.bits != 0) {
        value |= read_bits(stored, block.subs.high, index) << block.subs.low.bits;
      }
      return to_floats(value - block.sub_zero);
    }
  }
};

}  // namespace
}  // namespace turnout::cpu
