// Moves GGUF's blocks into the layout of strips.h and out of it. One loop does both.
#include "cpu/strips.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/quantize.h"

namespace turnout::cpu {
namespace {

using quantization::index_of;

static_assert(std::endian::native == std::endian::little);

constexpr bool fits_a_strip(FormatInfo row) {
  const GgufBlock& block = row.gguf;
  return !row.is_gguf() ||
         (block.inputs % run_inputs == 0 && 256 % block.inputs == 0 &&
          (block.group == run_inputs || block.group == run_inputs / 2) &&
          block.codes.low.stride % step_inputs == 0 &&
          (block.codes.high.stride % step_inputs == 0 || block.codes.high.bits <= 1));
}
static_assert(every_format(fits_a_strip));

constexpr uint32_t in_each_byte = 0x01010101;

uint32_t load_word(const uint8_t* source) {
  uint32_t word;
  std::memcpy(&word, source, sizeof(word));
  return word;
}

void store_word(uint8_t* target, uint32_t word) { std::memcpy(target, &word, sizeof(word)); }

/// The bits that a plane has of the step that starts at `input`, a byte for each input.
template <BitPlane Plane>
uint32_t read_step(const uint8_t* block, int input) {
  if constexpr (Plane.stride == 1) {  // The product repeats the four bits at every seventh place.
    return (block[Plane.byte_of(input)] >> Plane.shift_of(input) & 15U) * 0x204081 & in_each_byte;
  } else {
    return load_word(block + Plane.byte_of(input)) >> Plane.shift_of(input) &
           Plane.mask() * in_each_byte;
  }
}

/// The reverse, into a block that started as zeros.
template <BitPlane Plane>
void write_step(uint8_t* block, int input, uint32_t step) {
  uint8_t* target = block + Plane.byte_of(input);
  if constexpr (Plane.stride == 1) {
    *target = static_cast<uint8_t>(*target | step * 0x1020408 >> 24 << Plane.shift_of(input));
  } else {
    store_word(target, load_word(target) | step << Plane.shift_of(input));
  }
}

/// One channel's lines of one plane of a run.
template <bool Packs, BitPlane Plane>
void move_plane(uint8_t* lines, uint8_t* block, int first_input, uint32_t flipped_bits) {
  constexpr int places = Plane.per_byte();
#pragma GCC unroll 8
  for (int line = 0; line < Plane.bits; ++line, lines += line_bytes) {
    uint32_t word = Packs ? 0 : load_word(lines) ^ flipped_bits;
#pragma GCC unroll 8
    for (int place = 0; place < places; ++place) {
      const int input = first_input + (line * places + place) * step_inputs;
      if constexpr (Packs) {
        word |= read_step<Plane>(block, input) << place * Plane.bits;
      } else {
        write_step<Plane>(block, input, word >> place * Plane.bits & Plane.mask() * in_each_byte);
      }
    }
    if constexpr (Packs) store_word(lines, word ^ flipped_bits);
  }
}

template <bool Packs, Format F>
void move_block(uint8_t* packed, uint8_t* plain, int channel) {
  static constexpr GgufBlock block = format_info(F).gguf;
  static constexpr BitPlane low = block.codes.low;
  static constexpr BitPlane high = block.codes.high;
  constexpr uint32_t sign_bits = block.code == GgufCode::int8 ? int8_bias * in_each_byte : 0;
  constexpr uint32_t flipped_bits = is_complemented(block) ? ~0U : sign_bits;
  constexpr int scale_bytes = block.bytes - block.code_bytes();
#pragma GCC unroll 32
  for (int left = 0; left < scale_bytes; ++left) {
    const int at = left < block.codes_offset() ? left : left + block.code_bytes();
    const int even = at & ~1;
    const bool is_half =
        block.scale == GgufScale::float16 &&
        (even == block.scale_offset || (block.has_minimums() && even == block.minimum_offset));
    uint8_t& stored = is_half ? packed[even * half_channels + channel * 2 + at % 2]
                              : packed[at * half_channels + channel];
    Packs ? stored = plain[at] : plain[at] = stored;
  }
#pragma GCC unroll 8
  for (int run = 0; run < block.inputs / run_inputs; ++run) {
    uint8_t* lines = packed + run_offset(block, run) + channel * 4;
    move_plane<Packs, low>(lines, plain, run * run_inputs, flipped_bits);
    if constexpr (high.bits != 0) {
      move_plane<Packs, high>(lines + low.bits * line_bytes, plain, run * run_inputs, flipped_bits);
    }
  }
}

/// One row of a weight in the portable form, as GGUF's blocks.
class Row {
 public:
  Row(const WeightView& weight, int64_t expert, int64_t row)
      : weight_(weight), expert_(expert), row_(row) {}

  bool has_contiguous_blocks() const { return !is_mxfp4() && weight_.codes.strides[2] == 1; }
  uint8_t& code(int64_t column) const { return element(weight_.codes, column); }

  void read(uint8_t* block, int64_t index, int bytes) const {
    if (!is_mxfp4()) {
      for (int i = 0; i < bytes; ++i) block[i] = code(index * bytes + i);
      return;
    }
    uint8_t pairs[mxfp4_pairs] = {};
    for (int i = 0, count = pairs_in(index); i < count; ++i)
      pairs[i] = code(index * mxfp4_pairs + i);
    block[0] = element(weight_.scales, index);
    for (int i = 0; i < mxfp4_pairs / 2; ++i) {
      swap_nibbles(block[1 + 2 * i], block[2 + 2 * i], pairs[i], pairs[mxfp4_pairs / 2 + i]);
    }
  }

  void write(const uint8_t* block, int64_t index, int bytes) const {
    if (!is_mxfp4()) {
      for (int i = 0; i < bytes; ++i) code(index * bytes + i) = block[i];
      return;
    }
    uint8_t pairs[mxfp4_pairs];
    element(weight_.scales, index) = block[0];
    for (int i = 0; i < mxfp4_pairs / 2; ++i) {
      swap_nibbles(pairs[i], pairs[mxfp4_pairs / 2 + i], block[1 + 2 * i], block[2 + 2 * i]);
    }
    for (int i = 0, count = pairs_in(index); i < count; ++i)
      code(index * mxfp4_pairs + i) = pairs[i];
  }

 private:
  /// Our own mxfp4 has neighbours in a byte, where GGUF's has inputs that are 16 apart.
  bool is_mxfp4() const { return weight_.spec.format == Format::mxfp4; }
  static constexpr int mxfp4_pairs = 16;

  int pairs_in(int64_t block) const {
    return static_cast<int>(
        std::min<int64_t>(mxfp4_pairs, weight_.codes.shape[2] - block * mxfp4_pairs));
  }

  static void swap_nibbles(uint8_t& lows, uint8_t& highs, uint8_t first, uint8_t second) {
    lows = static_cast<uint8_t>((first & 15) | second << 4);
    highs = static_cast<uint8_t>(first >> 4 | (second & 0xF0));
  }

  uint8_t& element(const TensorView& tensor, int64_t column) const {
    return static_cast<uint8_t*>(tensor.data)[index_of(tensor, expert_, row_, column)];
  }

  const WeightView& weight_;
  int64_t expert_;
  int64_t row_;
};

template <bool Packs>
struct MoveStrip {
  template <Format F>
  static void run(uint8_t* strip, const WeightView& weight, int64_t expert, int64_t first_row) {
    constexpr int bytes = format_info(F).gguf.bytes;
    const int64_t blocks = ceil_div<int64_t>(weight.spec.in_features, format_info(F).gguf.inputs);
    const int64_t rows = std::min<int64_t>(half_channels, weight.spec.out_features - first_row);
    if (Packs && rows < half_channels) std::fill_n(strip, blocks * bytes * half_channels, 0);
    for (int channel = 0; channel < rows; ++channel) {
      const Row row(weight, expert, first_row + channel);
      const uint8_t* contiguous = row.has_contiguous_blocks() ? &row.code(0) : nullptr;
      for (int64_t index = 0; index < blocks; ++index) {
        uint8_t block[bytes] = {};  // A copy, which the stores into the strip cannot alias.
        if (Packs && contiguous != nullptr) {
          std::memcpy(block, contiguous + index * bytes, bytes);
        } else if (Packs) {
          row.read(block, index, bytes);
        }
        move_block<Packs, F>(strip + index * bytes * half_channels, block, channel);
        if (!Packs) row.write(block, index, bytes);
      }
    }
  }
};

}  // namespace

void pack_strip(uint8_t* strip, const WeightView& weight, int64_t expert, int64_t first_row) {
  with_gguf_format<MoveStrip<true>>(strip_format(weight.spec.format), strip, weight, expert,
                                    first_row);
}

void unpack_strip(const WeightView& weight, int64_t expert, int64_t first_row, uint8_t* strip) {
  with_gguf_format<MoveStrip<false>>(strip_format(weight.spec.format), strip, weight, expert,
                                     first_row);
}

}  // namespace turnout::cpu
