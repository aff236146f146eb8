// Weights in place with contiguous inputs: dot products, with one input to a lane.
//
// Lanes are added up after every `block_inputs`, whatever the shape of the register tile, so a
// result does not depend on the other rows. The policies are those of multiply_strided.h.
#pragma once

#include "cpu/simd/chunk.h"
#include "cpu/simd/transpose.h"

namespace turnout::cpu {
namespace {

constexpr int dot_outputs = 4;
constexpr int dot_rows = vector_bytes == 64 ? 6 : 3;
constexpr int dot_step = 2 * lanes;  ///< In inputs.
/// Short enough that the staged rows of a register tile stay in L1 for all outputs of a stripe.
constexpr int block_inputs = 1024;
constexpr int inputs_per_prefetch = 64;

/// The outputs of a stripe: about 16 KiB of weights. With many rows it is at least 16, so that each
/// load of the rows into L1 serves enough outputs.
inline int stripe_outputs(const StridedTile& tile) {
  const int64_t row_bytes = tile.matrix.inputs * tile.matrix.value_bytes;
  int outputs = tile.rows <= 2 * dot_rows ? dot_outputs : 16;
  while (outputs < half_channels && outputs * row_bytes < 12 * 1024) outputs *= 2;
  return outputs;
}

/// The stripe that starts at `channel` of the tile's panel.
inline Stripe rows_at(const StridedTile& tile, int channel) {
  const HalfPanel half = tile.matrix.half_of(tile.first_panel, channel / half_channels);
  const int first = channel % half_channels;
  return tile.matrix.rows(half.data + first * tile.matrix.output_stride,
                          std::clamp(half.outputs - first, 0, stripe_outputs(tile)));
}

struct SumOfFloats {
  TURNOUT_INLINE Words operator()(Words a, Words b) const { return Words(Floats(a) + Floats(b)); }
};

/// Four outputs' weights for a run of whole steps.
struct DotWeights {
  const std::byte* outputs[dot_outputs];
  int64_t first_input;
  int inputs;
};

/// Adds to four accumulators of each of `Rows` rows.
template <class Values, int Rows>
__attribute__((noinline)) void add_dots(float* accumulators, const std::byte* const* staged,
                                        const DotWeights& weights, StripeFetcher& fetcher) {
  const std::byte* rows[Rows];
  TURNOUT_UNROLL
  for (int r = 0; r < Rows; ++r) rows[r] = staged[r] + weights.first_input * Values::x_bytes;
  const DotWeights own = weights;
  Floats acc[Rows][dot_outputs] = {};
  TURNOUT_KEEP_LOOP
  for (int64_t input = 0; input < own.inputs;) {
    fetcher.advance();
    const int64_t pause = std::min<int64_t>(input + inputs_per_prefetch, own.inputs);
    TURNOUT_KEEP_LOOP
    do {
      TURNOUT_UNROLL
      for (int part = 0; part < Values::parts; ++part) {
        Ints x[Rows];
        TURNOUT_UNROLL
        for (int r = 0; r < Rows; ++r) {
          x[r] = load<Ints>(rows[r] + input * Values::x_bytes + part * vector_bytes);
        }
        TURNOUT_UNROLL
        for (int c = 0; c < dot_outputs; ++c) {
          const Ints w = Values::along(own.outputs[c] + input * Values::bytes, part);
          TURNOUT_UNROLL
          for (int r = 0; r < Rows; ++r) acc[r][c] = Values::dot(acc[r][c], w, x[r]);
        }
        // Without the fence, GCC keeps the loaded weights for the next part, and spills registers.
        if (Rows > 2) std::atomic_signal_fence(std::memory_order_seq_cst);
      }
      input += dot_step;
    } while (input < pause);
  }
  using Four = float __attribute__((vector_size(16)));
  TURNOUT_UNROLL
  for (int r = 0; r < Rows; ++r, accumulators += panel_channels) {
    Words parts[] = {Words(acc[r][0]), Words(acc[r][1]), Words(acc[r][2]), Words(acc[r][3])};
    const Words four = reduce_four(parts, SumOfFloats());
    store(accumulators, load<Four>(accumulators) + load<Four>(&four));
  }
}

template <class Values, int Most = dot_rows>
TURNOUT_INLINE void add_dots_of(int rows, float* accumulators, const std::byte* const* staged,
                                const DotWeights& weights, StripeFetcher& fetcher) {
  if constexpr (Most > 1) {
    if (rows < Most)
      return add_dots_of<Values, Most - 1>(rows, accumulators, staged, weights, fetcher);
  }
  add_dots<Values, Most>(accumulators, staged, weights, fetcher);
}

/// `outputs` outputs of a half panel from `first` on, for inputs of one block. Inputs that lie
/// apart, or do not fill a step, are copied and padded with zeros.
template <class Values>
void multiply_block(const Tile& tile, float* accumulators, const StridedMatrix& matrix,
                    const std::byte* first, int outputs, int64_t first_input, int inputs,
                    StripeFetcher& fetcher) {
  const bool copies = !matrix.has_contiguous_inputs() || inputs % dot_step != 0;
  const int passes = ceil_div(tile.row_count, dot_rows);
  const int height = tile.row_count / passes;
  const int taller = tile.row_count % passes;
  alignas(cache_line) std::byte padded[dot_outputs][block_inputs * Values::bytes];
  DotWeights weights = {
      .outputs = {}, .first_input = first_input, .inputs = round_up(inputs, dot_step)};
  first += first_input * matrix.input_stride;
  for (int pass = 0, row = 0; pass < passes; ++pass) {
    const int rows = height + (pass < taller ? 1 : 0);
    for (int output = 0; output < outputs; output += dot_outputs) {
      for (int c = 0; c < dot_outputs; ++c) {
        weights.outputs[c] = first + std::min(output + c, outputs - 1) * matrix.output_stride;
        if (!copies) continue;
        std::memset(padded[c] + (weights.inputs - dot_step) * Values::bytes, 0,
                    dot_step * Values::bytes);
        copy_strided(padded[c], 1, weights.outputs[c], matrix.input_stride / Values::bytes, inputs,
                     Values::bytes);
        weights.outputs[c] = padded[c];
      }
      add_dots_of<Values>(rows, accumulators + row * panel_channels + output, tile.rows + row,
                          weights, fetcher);
    }
    row += rows;
  }
}

/// `last` is what to prefetch during the last stripe.
template <class Values>
void multiply_rows(const Tile& tile, const StridedTile& strided, const Stripe& last) {
  const StridedMatrix& matrix = strided.matrix;
  const int height = stripe_outputs(strided);
  const int64_t whole_steps = matrix.inputs / dot_step * dot_step;
  const int advances = ceil_div(static_cast<int>(matrix.inputs), inputs_per_prefetch) *
                       ceil_div(tile.row_count, dot_rows) * height / dot_outputs;
  StripeFetcher fetcher;
  UpcomingFetcher upcoming(tile, panel_channels / height);
  for (int channel = 0; channel < panel_channels; channel += height) {
    const HalfPanel half = matrix.half_of(strided.first_panel, channel / half_channels);
    const int first = channel % half_channels;
    const int outputs = std::min(height, half.outputs - first);
    if (outputs <= 0) continue;
    upcoming.advance();
    const Stripe next =
        channel + height < panel_channels ? rows_at(strided, channel + height) : last;
    fetcher.start(next, advances);
    const std::byte* start = half.data + first * matrix.output_stride;
    for (int64_t input = 0, end = 0; input < matrix.inputs; input = end) {
      end = input < whole_steps ? std::min(input + block_inputs, whole_steps) : matrix.inputs;
      multiply_block<Values>(tile, tile.accumulators + channel, matrix, start, outputs, input,
                             static_cast<int>(end - input), fetcher);
    }
  }
}

}  // namespace
}  // namespace turnout::cpu
