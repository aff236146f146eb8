// A decoder for each kind of code. It turns a step's codes into exact operands, one channel to a
// lane. Scales are not applied here: they multiply the FP32 accumulators, once for each group.
#pragma once

#include "cpu/simd/convert.h"

namespace turnout::cpu {
namespace {

/// A step is decoded in parts, each of which fills a 32-bit lane: four parts of one input for
/// float32 operands, two parts of two inputs for bfloat16, and one part of four inputs for int8.
template <class T>
concept WeightDecoder = requires(const std::byte* stored, int half, int first, int part,
                                 Ints zeros) {
  // The stored bytes of a step, and from one channel's codes to the next channel's.
  { T::step_bytes } -> std::convertible_to<int>;
  { T::channel_bytes } -> std::convertible_to<int>;
  // An operand times this is the code's value. It is folded into the group's scale.
  { T::unit } -> std::convertible_to<float>;
  // Prepares the stored zero points of one vector's channels for `get`. Takes null for none.
  { T::zeros(stored) } -> std::same_as<Ints>;
  // One part of a step, for the channels from `first` on in one half of the panel.
  { T::get(stored, half, first, part, zeros) } -> std::same_as<Ints>;
};

template <int StepBytes, int ChannelBytes = 4>
struct DecoderBase {
  static constexpr int step_bytes = StepBytes;
  static constexpr int channel_bytes = ChannelBytes;
  static constexpr float unit = 1.0F;

  TURNOUT_INLINE static Ints zeros(const std::byte* /*stored*/) { return Ints{}; }
};

TURNOUT_INLINE const std::byte* code_at(const std::byte* step, CodeKind code, int half, int first,
                                        int input) {
  return step + code_offset(code, Compute::native, half * half_channels + first, input);
}

/// Operands as they are: float32, bfloat16 or int8 weights, or any others after `decode_chunk`.
template <int Parts>
struct Plain : DecoderBase<Parts * panel_channels * 4> {
  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int part, Ints) {
    return load<Ints>(step + (part * panel_channels + half * half_channels + first) * 4);
  }
};

/// int4 to unsigned bytes.
struct Nibbles : DecoderBase<128> {
  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int, Ints) {
    return Ints((load<Words>(step + first * 4) >> (half * 4)) & 0x0F0F0F0F);
  }
};

struct Bf16ToFloat : DecoderBase<512> {
  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int part, Ints) {
    const Words pair = Words(Plain<2>::get(step, half, first, part / 2, Ints{}));
    return Ints(part % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U);
  }
};

struct Fp16ToFloat : DecoderBase<512, 2> {
  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int part, Ints) {
    return Ints(load_fp16(code_at(step, CodeKind::float16, half, first, part)));
  }
};

struct Fp8ToFloat : DecoderBase<256, 1> {
  static constexpr float unit = 256.0F;

  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int part, Ints) {
    return Ints(load_e4m3(code_at(step, CodeKind::e4m3, half, first, part)));
  }
};

struct Int8ToFloat : DecoderBase<256> {
  TURNOUT_INLINE static Ints zeros(const std::byte* stored) {
    return stored == nullptr ? splat(int8_bias) : load_bytes(stored);
  }

  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int part, Ints zeros) {
    const Words four = load<Words>(code_at(step, CodeKind::int8, half, first, 0));
    return Ints(to_floats(Ints((four >> (part * 8)) & 0xFF) - zeros));
  }
};

/// Input `part` of four signed bytes that lie in the order of 4-bit codes.
TURNOUT_INLINE Ints byte_to_float(Bytes four, int part) {
  const int place = code_offset(CodeKind::uint4, Compute::native, 0, part);
  return Ints(to_floats(Ints(Words(four) << (24 - place * 8)) >> 24));
}

struct Int4ToFloat : DecoderBase<128> {
  TURNOUT_INLINE static Ints zeros(const std::byte* stored) {
    return (stored == nullptr ? splat(8) : load_bytes(stored) & 15) * 0x01010101;
  }

  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int part, Ints zeros) {
    return byte_to_float(Bytes(Nibbles::get(step, half, first, 0, Ints{})) - Bytes(zeros), part);
  }
};

struct E2m1ToFloat : DecoderBase<128> {
  static constexpr float unit = 0.5F;

  TURNOUT_INLINE static Ints get(const std::byte* step, int half, int first, int part, Ints) {
    const Bytes codes = Bytes(Nibbles::get(step, half, first, 0, Ints{}));
    return byte_to_float(double_e2m1(codes), part);
  }
};

/// Fills `scales`, [64], with a group's scales times `unit`.
TURNOUT_INLINE void decode_scales(float* scales, const std::byte* stored, GroupScales type,
                                  float unit) {
  for (int i = 0; i < panel_channels; i += lanes) {
    Floats values = splat(1.0F);
    switch (type) {
      case GroupScales::none: break;
      case GroupScales::float32: values = load<Floats>(stored + i * 4); break;
      case GroupScales::bfloat16: values = load_bf16(stored + i * 2); break;
      case GroupScales::float16: values = load_fp16(stored + i * 2); break;
      case GroupScales::e8m0: values = load_e8m0(stored + i); break;
      case GroupScales::e4m3: values = load_e4m3_or_nan(stored + i); break;
      case GroupScales::per_half:
        values = splat(load<float>(stored + i / half_channels * 4));
        break;
    }
    store(scales + i, unit == 1.0F ? values : values * unit);
  }
}

}  // namespace
}  // namespace turnout::cpu
