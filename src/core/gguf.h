// What a row of the format table says about a block of one of GGUF's formats. Each of them is
//
//     value = block scale * sub-scale * (code - zero) + minimum
//
// and they differ in which of those parts they have, and in where the bits lie.
#pragma once

#include <cstdint>

namespace turnout {

/// Small numbers, several to a byte. The lowest bits of `stride` bytes hold as many numbers, the
/// bits above them the next ones, and so on.
struct BitPlane {
  int offset = 0;
  int bits = 0;  ///< 1, 2, 4 or 8, or 0 if there is no such plane.
  int stride = 1;

  constexpr int per_byte() const { return 8 / bits; }
  constexpr int byte_of(int i) const {
    return offset + i / stride / per_byte() * stride + i % stride;
  }
  constexpr int shift_of(int i) const { return i / stride % per_byte() * bits; }
  constexpr uint32_t mask() const { return (1U << bits) - 1; }
};

/// Numbers whose low and high bits lie apart.
struct BitPlanes {
  BitPlane low = {};
  BitPlane high = {};

  constexpr int bits() const { return low.bits + high.bits; }
};

enum class GgufCode : int32_t {
  integer,  ///< Unsigned, less `zero`.
  int8,
  e2m1,
  iq4,  ///< An index into `iq4_values`.
};

inline constexpr int8_t iq4_values[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                          1,    13,   25,  38,  53,  69,  89,  113};

enum class GgufScale : int32_t {
  float16,
  e8m0,
  e4m3,  ///< One for each group. The sign is ignored, and 0x7F is zero.
};

/// A small integer for each group. Where there are minimums, theirs follow those of the scales.
enum class SubScales : int32_t {
  none,
  planes,  ///< Less `sub_zero`.
  int8,
  /// Sixteen in 12 bytes. Bytes 0 to 7 have the first four of each kind in their low six bits. The
  /// others take a nibble from bytes 8 to 11, and those spare bits on top.
  six_bits,
};

struct GgufBlock {
  const char* type = nullptr;  ///< GGUF's name, or null for the other formats.
  int inputs = 0;
  int bytes = 0;
  int group = 32;  ///< The inputs that share a scale.
  BitPlanes codes = {};
  GgufCode code = GgufCode::integer;
  int zero = 0;
  GgufScale scale = GgufScale::float16;
  int scale_offset = 0;
  /// Of a float16, or 0 for none. It is the minimum itself, or minus the factor of its sub-scales.
  int minimum_offset = 0;
  SubScales sub_scales = SubScales::none;
  BitPlanes subs = {};
  int sub_zero = 0;

  constexpr bool present() const { return type != nullptr; }
  constexpr bool has_minimums() const { return minimum_offset != 0; }
  constexpr int groups() const { return inputs / group; }
  /// The planes of the codes lie next to each other, from here on.
  constexpr int codes_offset() const {
    const bool high_is_first = codes.high.bits != 0 && codes.high.offset < codes.low.offset;
    return high_is_first ? codes.high.offset : codes.low.offset;
  }
  constexpr int code_bytes() const { return inputs * codes.bits() / 8; }
};

}  // namespace turnout
