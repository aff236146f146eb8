// The prepacked layout, shared by the packer and the kernels.
//
// An expert is [panel][block]. A panel is 64 packed rows, which are output channels. A block is
// what one pipeline stage holds of a panel: 128 inputs (128 bytes of a float weight) as codes, then
// their scales and zero points. A span is 32 inputs of a block. If the format has a factor for each
// channel, which the epilogue applies, the factors follow, and then one kept word for each row.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "turnout/weight.h"

namespace turnout::cuda {

inline constexpr int panel_rows = 64;
inline constexpr int span_inputs = 32;  ///< The smallest group of integer codes.
inline constexpr int block_spans = 4;
inline constexpr int code_bytes = panel_rows * 128;  ///< Of a block.
inline constexpr int nibble_code_bytes = code_bytes / 2;
inline constexpr int nibble_words = 8;  ///< Of a thread and block: one for each step.

/// How a block's codes are ordered.
enum class Order : int32_t {
  tile,         ///< A PanelTile, which wgmma reads itself.
  bytes_to_16,  ///< The rest are [load][thread][8 bytes], in the order of mma fragments.
  nibbles_to_16,
  nibbles_to_8,
  /// Weights that were never packed, as TMA copies leave them. See strided.h.
  strided_rows,
  strided_columns,
};

/// Where a block has the gate of its channels.
enum class GatePlace : int32_t {
  packed,       ///< As `row_origin` says, if there is a gate.
  first_half,   ///< 32 gate rows, then their up rows.
  alternating,  ///< Each gate row is followed by its up row.
};

/// What is done to each word of nibbles, to make it cheaper to dequantize.
enum class Recoding : int32_t { none, scramble_fp4, sign_code };

/// Scales and zero points are [group][row pair][2]. Pair 8w + g is rows 16w + g and 16w + g + 8:
/// the two rows of a thread.
struct BlockLayout {
  int32_t bytes = 0;
  int32_t scale_offset = 0;  ///< 0 without scales.
  int32_t zero_offset = 0;  ///< 0 without zero points, or GGUF's minimums, which lie as its scales.
  int32_t groups = 1;
  int32_t scale_pair_bytes = 0;  ///< 0 if all pairs share one.
  DType scale_type = DType::float32;

  bool is_symmetric_group() const { return groups == 1 && zero_offset == 0; }

  TURNOUT_HOST_DEVICE int scale_at(int group, int pair) const {
    return scale_offset + (group * 32 + pair) * scale_pair_bytes;
  }
  TURNOUT_HOST_DEVICE int zero_at(int group, int pair) const {
    return zero_offset + (group * 32 + pair) * 2;
  }
  /// Where GGUF's scales and minimums end, and its sub-scales start if it has any.
  TURNOUT_HOST_DEVICE int sub_offset() const {
    return scale_at(zero_offset != 0 ? 2 * groups : groups, 0);
  }
};

struct WeightLayout {
  Order order = Order::tile;
  Recoding recoding = Recoding::none;
  BlockLayout block = {};
  int32_t block_inputs = 0;
  int32_t blocks = 0;  ///< Of one panel.
  int32_t panels = 0;
  int64_t factor_offset = 0;  ///< 0 without factors.
  int64_t expert_bytes = 0;
  GatePlace gate = GatePlace::packed;

  bool is_strided() const { return order >= Order::strided_rows; }

  TURNOUT_HOST_DEVICE int64_t block_at(int64_t expert, int panel, int index) const {
    return expert * expert_bytes + (int64_t{panel} * blocks + index) * block.bytes;
  }
  TURNOUT_HOST_DEVICE int64_t factor_at(int64_t expert, int row) const {
    return expert * expert_bytes + factor_offset + int64_t{row} * 4;
  }
  /// What `unpack` needs to undo the factor.
  TURNOUT_HOST_DEVICE int64_t kept_at(int64_t expert, int row) const {
    return factor_at(expert, panels * panel_rows + row);
  }
};

/// The spec of the same values in a format of our own, if there is one. The layout and the kernels
/// are then that format's.
WeightSpec in_own_format(const WeightSpec& spec);

/// For a weight whose spec is `in_own_format`.
WeightLayout weight_layout(const PackedWeight& weight);

/// GGUF's codes have their low nibbles as `Order::nibbles_to_16`. Further words of the thread hold
/// the bits above them, in the byte of their nibble. This counts eight bits to such a word.
TURNOUT_HOST_DEVICE constexpr int high_bits_at(int code_bits, int step, int half) {
  return (2 * step + half) * (code_bits - 4);
}

/// A thread holds the sub-scales of its two rows in span `thread % 4`. Those of Q6_K are a word of
/// [step][row]. Those of six bits are [scale or minimum][row], as [thread][low 16 bits] and then
/// [thread][high 8 bits].
inline constexpr int six_bit_low_bytes = 128 * 2;

/// GGUF's mixtures put Q6_K beside these, mostly as the down projection.
bool has_q6_k_companion(Format format);

/// Where each expert's packed bytes start. A shared expert of the same layout counts as one more.
struct ExpertWeights {
  const uint8_t* routed = nullptr;
  const uint8_t* shared = nullptr;
  int32_t shared_index = -1;

  ExpertWeights() = default;
  ExpertWeights(const PackedWeight& weight, const PackedWeight* shared_weight)
      : routed(static_cast<const uint8_t*>(weight.data)),
        shared(shared_weight ? static_cast<const uint8_t*>(shared_weight->data) : nullptr),
        shared_index(static_cast<int32_t>(weight.spec.experts)) {}

  TURNOUT_HOST_DEVICE const uint8_t* of(int expert, const WeightLayout& layout) const {
    return expert == shared_index ? shared : routed + expert * layout.expert_bytes;
  }
};

/// GroupReading for GGUF's integer codes. What a type lacks is read from the codes, and masked.
struct GgufReading {
  int32_t scale_offset = 0;
  int32_t minimum_offset = 0;
  int32_t span_stride = 0;  ///< Of both.
  int32_t sub_offset = 0;
  uint32_t sub_mask = 0;
  uint32_t fixed_subs = 0;
  uint32_t minimum_mask = 0;
  uint32_t minimum_signs = 0;
  float centre_over_zero = 0.0F;  ///< The code in the middle of the range, less the type's zero.
};

/// How to read a block's scales and zero points, whatever their type, group size or absence,
/// without a branch in the main loop.
struct GroupReading {
  int32_t scale_offsets[block_spans] = {};
  int32_t zero_offsets[block_spans] = {};
  int32_t pair_bytes = 0;
  int32_t second_word = 0;  ///< The offset of the word with the second row's scale.
  /// For `ptx::permute`: they make a float from such a word, or 1.0 if there are no scales.
  uint32_t selectors[2] = {};
  bool is_float16 = false;
  uint32_t zero_mask = 0;
  uint32_t fixed_zeros = 0;
  bool has_halves = false;  ///< GatePlace::first_half
  GgufReading gguf = {};
};

GroupReading group_reading(Format format, const WeightLayout& layout);

struct RowOrigin {
  int channel;
  bool is_gate;
};

/// Eight gate rows alternate with eight up rows, so that one thread holds both halves of a channel.
TURNOUT_HOST_DEVICE constexpr RowOrigin row_origin(int row, bool gated) {
  return gated ? RowOrigin{(row >> 4) * 8 + (row & 7), (row & 8) == 0} : RowOrigin{row, false};
}

TURNOUT_HOST_DEVICE constexpr int pair_row(int pair, int half) {
  return pair / 8 * 16 + pair % 8 + half * 8;
}

/// Where two consecutive inputs of one row lie in the words that a thread loads for a span.
struct CodePair {
  int half;   ///< Which of the thread's two rows.
  int input;  ///< The even one, from the start of the span.
  int word;
  int even_shift;
  int odd_shift;
};

inline constexpr int span_code_pairs = 8;

TURNOUT_HOST_DEVICE constexpr int span_words(Order order) {
  return order == Order::bytes_to_16 ? 4 : 2;
}

/// The offset of a thread's `word` of a block. Consecutive lanes load consecutive pairs of words,
/// so no two meet in a bank.
TURNOUT_HOST_DEVICE constexpr int code_word_at(int thread, int word) {
  return (word / 2 * 128 + thread) * 8 + word % 2 * 4;
}

TURNOUT_HOST_DEVICE constexpr CodePair code_pair(Order order, int thread, int index) {
  const int half = index % 2;
  const int near = index / 2 % 2;
  const int far = index / 4;
  if (order == Order::nibbles_to_8) {
    const int shift = near * 16 + half * 4;
    return {half, far * 16 + thread % 4 * 4 + near * 2, far, shift, shift + 8};
  }
  const int input = far * 16 + near * 8 + thread % 4 * 2;
  if (order == Order::bytes_to_16) return {half, input, index / 2, half * 16, half * 16 + 8};
  return {half, input, far, index % 4 * 4, index % 4 * 4 + 16};
}

TURNOUT_HOST_DEVICE constexpr uint32_t rotate_left(uint32_t word, int bits) {
  return word << bits | word >> (32 - bits);
}

/// E2M1 codes are scrambled within their word, so that pair `index` of four drops into the sign and
/// bits 8 to 6 of two bfloat16 values in nine instructions for all four. Those are the codes'
/// values times 2^-126.
TURNOUT_HOST_DEVICE constexpr uint32_t take_fp4_pair(uint32_t word, int index) {
  constexpr uint32_t mask = 0x81C081C0;
  switch (index) {
    case 0: return word & mask;
    case 1: return word << 4 & mask;
    case 2: return rotate_left(word, 10) & mask;
    default: return (word << 6 & 0x80C080C0) | (word >> 2 & 0x01000100);
  }
}

TURNOUT_HOST_DEVICE constexpr uint32_t scramble_fp4(uint32_t nibbles) {
  uint32_t pairs[4] = {};
  for (int i = 0; i < 4; ++i) {
    pairs[i] = (nibbles >> 4 * i & 0x00080008) << 12 | (nibbles >> 4 * i & 0x00070007) << 6;
  }
  return pairs[0] | pairs[1] >> 4 | rotate_left(pairs[2], 22) | (pairs[3] & 0x80C080C0) >> 6 |
         (pairs[3] & 0x01000100) << 2;
}

TURNOUT_HOST_DEVICE constexpr uint32_t unscramble_fp4(uint32_t word) {
  uint32_t nibbles = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t pair = take_fp4_pair(word, i);
    nibbles |= ((pair >> 12 & 0x00080008) | (pair >> 6 & 0x00070007)) << 4 * i;
  }
  return nibbles;
}

/// A symmetric INT4 value v becomes 2v, or -2v - 1 if it is negative. Adding 0x81 times the lowest
/// bit then gives a byte with a sign and twice the magnitude.
TURNOUT_HOST_DEVICE constexpr uint32_t sign_code(uint32_t nibbles) {
  const uint32_t negative = ~nibbles >> 3 & 0x11111111;
  return ((nibbles & 0x77777777) ^ negative * 7) << 1 | negative;
}

TURNOUT_HOST_DEVICE constexpr uint32_t undo_sign_code(uint32_t word) {
  return ((word >> 1 & 0x77777777) ^ (word & 0x11111111) * 7) | (~word & 0x11111111) << 3;
}

/// A row's largest E8M0 scale is stored as this, and the others as far below it as they were: 2^127
/// makes up for the 2^-126 of the FP4 codes. The row's factor holds the rest.
inline constexpr int top_e8m0_scale = 254;

/// FP4 weights with E4M3 scales enter the GEMM divided by this, so that 448 * 2^126 need not fit in
/// a scale.
inline constexpr float e4m3_scale_headroom = 256.0F;

}  // namespace turnout::cuda
