// Where the layout of layout.h has each field of GGUF's blocks, in bits from a block's start.
// `row` counts within the panel, and `input` within the block.
#pragma once

#include "core/formats.h"
#include "cuda/weights/layout.h"

namespace turnout::cuda {

class GgufPlaces {
 public:
  TURNOUT_HOST_DEVICE GgufPlaces(const BlockLayout& block, int code_bits, int row, int input)
      : block_(block),
        code_bits_(code_bits),
        pair_(row / 16 * 8 + row % 8),
        half_(row / 8 % 2),
        input_(input) {}

  /// The low nibble, or the whole of a code of eight bits.
  TURNOUT_HOST_DEVICE int code() const {
    if (code_bits_ == 8) return word_at(input_ / 8) + half_ * 16 + input_ % 2 * 8;
    return word_at(step()) + byte() * 8 + half_ * 4;
  }

  TURNOUT_HOST_DEVICE int high_bits() const {
    const int bit = high_bits_at(code_bits_, step(), half_);
    return word_at(nibble_words + bit / 8) + byte() * 8 + bit % 8;
  }

  TURNOUT_HOST_DEVICE int scale_bits() const { return block_.scale_pair_bytes * 4; }

  TURNOUT_HOST_DEVICE int scale() const {
    return block_.scale_at(span() % block_.groups, pair_) * 8 + half_ * scale_bits();
  }

  TURNOUT_HOST_DEVICE int minimum() const {
    return scale() + (block_.zero_offset - block_.scale_offset) * 8;
  }

  TURNOUT_HOST_DEVICE int sub_byte() const {
    return (block_.sub_offset() + holder() * 4 + step() % 2 * 2 + half_) * 8;
  }

  /// Two of the six bits of a sub-scale (`kind` 0) or a sub-minimum (1).
  TURNOUT_HOST_DEVICE int sub_third(int kind, int third) const {
    const int bit = (kind * 2 + half_) * 6 + third * 2;
    return block_.sub_offset() * 8 +
           (bit < 16 ? holder() * 16 + bit : (six_bit_low_bytes + holder()) * 8 + bit - 16);
  }

 private:
  TURNOUT_HOST_DEVICE int step() const { return input_ / 16; }
  TURNOUT_HOST_DEVICE int span() const { return input_ / span_inputs; }
  TURNOUT_HOST_DEVICE int byte() const { return input_ / 8 % 2 + input_ % 2 * 2; }
  TURNOUT_HOST_DEVICE int holder() const { return pair_ * 4 + span(); }

  TURNOUT_HOST_DEVICE int word_at(int word) const {
    return code_word_at(pair_ * 4 + input_ % 8 / 2, word) * 8;
  }

  const BlockLayout& block_;
  int code_bits_;
  int pair_;
  int half_;
  int input_;
};

/// No field crosses a word.
TURNOUT_HOST_DEVICE constexpr uint32_t field_at(const uint32_t* words, int bit, int bits) {
  return words[bit / 32] >> bit % 32 & ((1U << bits) - 1);
}

}  // namespace turnout::cuda
