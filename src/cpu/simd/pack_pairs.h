// Packs one chunk of a bfloat16 panel that is read in place, for AMX, whose operands must be in
// memory. Each function advances the fetcher once for every KiB that it writes.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/transpose.h"

namespace turnout::cpu {
namespace {

constexpr int pack_inputs = 128;
constexpr int pack_share_inputs = 8;

TURNOUT_INLINE std::byte* pair_at(std::byte* chunk, int channel, int input) {
  return chunk + code_offset(CodeKind::bfloat16, Compute::native, channel, input);
}

/// From contiguous inputs, by transposing squares of pairs.
inline void pack_rows(std::byte* chunk, const std::byte* const (&halves)[2], int64_t stride,
                      int inputs, StripeFetcher& fetcher) {
  for (int channel = 0; channel < panel_channels; channel += lanes) {
    const std::byte* rows = halves[channel / half_channels] + channel % half_channels * stride;
    for (int input = 0; input < inputs; input += 2 * lanes, rows += vector_bytes) {
      fetcher.advance();
      Words square[lanes];
      TURNOUT_UNROLL
      for (int i = 0; i < lanes; ++i) square[i] = load<Words>(rows + i * stride);
      transpose(square);
      std::byte* target = pair_at(chunk, channel, input);
      TURNOUT_UNROLL
      for (int i = 0; i < lanes; ++i) store(pair_at(target, 0, 2 * i), square[i]);
    }
  }
}

/// From contiguous outputs, or from gate and up outputs that alternate from `halves[1]` on.
template <bool Alternates>
void pack_columns(std::byte* chunk, const std::byte* const (&halves)[2], int64_t stride, int inputs,
                  StripeFetcher& fetcher) {
  const std::byte* rows[] = {halves[0], halves[1]};
  for (int input = 0; input < inputs; input += 2, chunk = pair_at(chunk, 0, 2)) {
    if (input % pack_share_inputs == 0) fetcher.advance();
    TURNOUT_UNROLL
    for (int channel = 0; channel < panel_channels; channel += lanes) {
      const int half = channel / half_channels;
      Words pairs;
      if constexpr (Alternates) {
        const std::byte* at = rows[1] + channel % half_channels * 4;
        pairs = pair_rows(load<Words>(at), load<Words>(at + stride), 1 - half);
      } else {
        const std::byte* at = rows[half] + channel % half_channels * 2;
        pairs = load_halves(at) | load_halves(at + stride) << 16;
      }
      store(pair_at(chunk, channel, 0), pairs);
    }
    for (const std::byte*& row : rows) row += 2 * stride;
  }
}

/// A chunk that reaches past the matrix, or has other strides, is first copied into padded rows.
__attribute__((noinline)) inline void pack_padded(std::byte* chunk, const StridedMatrix& matrix,
                                                  int64_t panel, int64_t first_input, int inputs,
                                                  StripeFetcher& fetcher) {
  const auto present = static_cast<int>(std::min<int64_t>(inputs, matrix.inputs - first_input));
  alignas(cache_line) std::byte rows[2][half_channels][pack_inputs * 2] = {};
  for (int half = 0; half < 2; ++half) {
    const HalfPanel source = matrix.half_of(panel, half);
    for (int row = 0; row < source.outputs; ++row) {
      const std::byte* values =
          source.data + row * matrix.output_stride + first_input * matrix.input_stride;
      if (matrix.has_contiguous_inputs()) {
        std::copy_n(values, present * 2, rows[half][row]);
      } else {
        copy_strided(rows[half][row], 1, values, matrix.input_stride / 2, present, 2);
      }
    }
  }
  pack_rows(chunk, {rows[0][0], rows[1][0]}, pack_inputs * 2, inputs, fetcher);
}

/// `inputs` includes the padding of the packed layout.
inline void pack_pairs(std::byte* chunk, const StridedMatrix& matrix, int64_t panel,
                       int64_t first_input, int inputs, StripeFetcher& fetcher) {
  const HalfPanel second = matrix.half_of(panel, 1);
  const int64_t offset = first_input * matrix.input_stride;
  const std::byte* const halves[] = {matrix.half_of(panel, 0).data + offset, second.data + offset};
  const bool is_whole = second.outputs == half_channels && first_input + inputs <= matrix.inputs;
  if (is_whole && matrix.has_contiguous_inputs()) {
    pack_rows(chunk, halves, matrix.output_stride, inputs, fetcher);
  } else if (is_whole && matrix.alternates()) {
    pack_columns<true>(chunk, halves, matrix.input_stride, inputs, fetcher);
  } else if (is_whole && matrix.is_transposed()) {
    pack_columns<false>(chunk, halves, matrix.input_stride, inputs, fetcher);
  } else {
    pack_padded(chunk, matrix, panel, first_input, inputs, fetcher);
  }
}

}  // namespace
}  // namespace turnout::cpu
