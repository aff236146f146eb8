// Float weights that are read in place, on the vector units. Nothing is copied: for a few rows, a
// copy through L1 would add half to the time of the GEMM.
//
// `Values` is a policy for the stored type. It reads `2 * lanes` neighbouring values:
//
//     along(at, part)          as inputs of one output, in `parts` operands
//     across(at, stride, v)    as outputs, in two operands that each meet 4 bytes of staged inputs
//     splits_pairs             whether two such operands are the even and the odd values
//     bytes, x_bytes           the size of a value, and of a staged input
#pragma once

#include "cpu/simd/chunk.h"
#include "cpu/simd/transpose.h"

namespace turnout::cpu {
namespace {

// Weights in place with contiguous inputs: dot products, with one input to a lane.
//
// Lanes are added up after every `block_inputs`, whatever the shape of the register tile, so a
// result does not depend on the other rows.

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

// Weights in place with contiguous outputs: one output to a lane, as in a packed panel.
//
// Accumulators are kept in memory between stripes and take their inputs in order, so results depend
// on neither the stripes nor the other rows.

constexpr int most_stripe_inputs = 64;

/// Each input of a stripe is one stream through memory, and few streams are fastest. But many rows
/// are compute-bound, and gain from more inputs for each load and store of their accumulators.
inline int stripe_inputs(int rows) {
  if (rows <= 2) return 8;
  return rows <= 12 ? 16 : most_stripe_inputs;
}

/// The 64 columns of a panel as they lie in memory, for some inputs.
struct Columns {
  const std::byte* halves[2];
  int64_t stride;
  int64_t first_input;
  int inputs;
  int panels = 1;  ///< Each lies `panel_bytes` after the one before.
  int64_t panel_bytes = 0;
  int64_t accumulator_stride = 0;
  int64_t ahead = 0;  ///< From a value to the one that is prefetched as it is read.
};

/// Adds to the 64 accumulators of each of `Rows` rows. The fetcher advances once for each vector of
/// accumulators.
template <class Values, int Rows>
__attribute__((noinline)) void add_columns(float* first_accumulators,
                                           const std::byte* const* staged, const Columns columns,
                                           StripeFetcher& fetcher) {
  constexpr int vectors = 2 * std::min(tile_pairs(Rows), half_channels / lanes);
  constexpr unsigned strips = panel_channels / (vectors * lanes);
  const std::byte* rows[Rows];
  TURNOUT_UNROLL
  for (int r = 0; r < Rows; ++r) rows[r] = staged[r] + columns.first_input * Values::x_bytes;
  const int64_t stride = columns.stride;
  const int64_t x_end = columns.inputs * Values::x_bytes;
  TURNOUT_KEEP_LOOP
  for (unsigned strip = 0; strip < columns.panels * strips; ++strip) {
    const unsigned first = strip % strips * vectors * lanes;
    const int64_t offset = strip / strips * columns.panel_bytes;
    float* accumulators = first_accumulators + strip / strips * columns.accumulator_stride;
    if (columns.ahead == 0) fetcher.advance(Rows * vectors);
    const std::byte* left =
        columns.halves[first / half_channels] + offset + first % half_channels * Values::bytes;
    const std::byte* right = columns.halves[1] + offset;  // Read only by a tile of 64 columns.
    Floats acc[Rows][vectors];
    TURNOUT_UNROLL
    for (int i = 0; i < Rows * vectors; ++i) {
      acc[i / vectors][i % vectors] =
          load<Floats>(accumulators + i / vectors * panel_channels + first + i % vectors * lanes);
    }
    int64_t x = 0;
    TURNOUT_KEEP_LOOP
    do {
      Ints weights[vectors];
      TURNOUT_UNROLL
      for (int v = 0; v < vectors; ++v) {
        const int column = v / 2 * 2 * lanes;
        const std::byte* half = column < half_channels ? left : right;
        const std::byte* at = half + column % half_channels * Values::bytes;
        weights[v] = Values::across(at, stride, v % 2);
        if (v % 2 == 0 && column * Values::bytes % cache_line == 0) {
          __builtin_prefetch(at + columns.ahead, 0, 2);
          if (Values::x_bytes == 2) __builtin_prefetch(at + stride + columns.ahead, 0, 2);
        }
      }
      TURNOUT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Ints value = splat(load<int32_t>(rows[r] + x));
        TURNOUT_UNROLL
        for (int v = 0; v < vectors; ++v) acc[r][v] = Values::dot(acc[r][v], weights[v], value);
      }
      left += 4 / Values::x_bytes * stride;
      right += 4 / Values::x_bytes * stride;
      x += 4;
    } while (x < x_end);
    TURNOUT_UNROLL
    for (int i = 0; i < Rows * vectors; ++i) {
      store(accumulators + i / vectors * panel_channels + first + i % vectors * lanes,
            acc[i / vectors][i % vectors]);
    }
  }
}

template <class Values, int Most = float_rows>
TURNOUT_INLINE void add_columns_of(int rows, float* accumulators, const std::byte* const* staged,
                                   const Columns& columns, StripeFetcher& fetcher) {
  if constexpr (Most > 1) {
    if (rows < Most)
      return add_columns_of<Values, Most - 1>(rows, accumulators, staged, columns, fetcher);
  }
  add_columns<Values, Most>(accumulators, staged, columns, fetcher);
}

/// A panel that reaches past the matrix, or ends within a pair of inputs, is copied to `padded`.
TURNOUT_INLINE Columns columns_at(const StridedMatrix& matrix, int64_t panel, int64_t first_input,
                                  int inputs, std::byte* padded) {
  const int half_bytes = half_channels * matrix.value_bytes;
  HalfPanel halves[] = {matrix.half_of(panel, 0), matrix.half_of(panel, 1)};
  if (matrix.alternates()) {
    const HalfPanel both = {halves[1].data, 2 * halves[1].outputs};
    halves[0] = {both.data, std::min(both.outputs, half_channels)};
    halves[1] = {both.data + half_bytes, both.outputs - halves[0].outputs};
  }
  const int64_t stride = matrix.input_stride;
  for (HalfPanel& half : halves) half.data += first_input * stride;
  if (halves[1].outputs == half_channels && inputs % 2 == 0) [[likely]] {
    return {{halves[0].data, halves[1].data}, stride, first_input, inputs};
  }
  std::memset(padded, 0, static_cast<size_t>(round_up(inputs, 2)) * 2 * half_bytes);
  for (int i = 0; i < 2 * inputs; ++i) {
    const HalfPanel& half = halves[i % 2];
    std::copy_n(half.data + i / 2 * stride, half.outputs * matrix.value_bytes,
                padded + i * half_bytes);
  }
  return {{padded, padded + half_bytes}, 2 * half_bytes, first_input, inputs};
}

/// Permutes a row of accumulators from the order of `across` into that of a panel's channels.
template <class Values>
TURNOUT_INLINE void restore_channel_order(float* row, bool alternates) {
  Floats all[panel_channels / lanes];
  std::memcpy(all, row, sizeof(all));
  TURNOUT_UNROLL
  for (int v = 0; v < panel_channels / lanes; v += 2) {
    const Floats a = all[v];
    const Floats b = all[v + 1];
    if (alternates) {
      store(row + half_channels + v / 2 * lanes, Values::splits_pairs ? a : every_second<0>(a, b));
      store(row + v / 2 * lanes, Values::splits_pairs ? b : every_second<1>(a, b));
    } else if (Values::splits_pairs) {
      store(row + v * lanes, shuffle(a, b, [](int i) { return i / 2 + i % 2 * lanes; }));
      store(row + (v + 1) * lanes,
            shuffle(a, b, [](int i) { return (lanes + i) / 2 + i % 2 * lanes; }));
    }
  }
}

/// `last` is what to prefetch during the last stripe.
template <class Values>
void multiply_columns(const Tile& tile, const StridedTile& strided, const Stripe& last) {
  const StridedMatrix matrix = strided.matrix;
  const int width = stripe_inputs(tile.row_count);
  const int passes = ceil_div(tile.row_count, float_rows);
  const int height = tile.row_count / passes;
  const int taller = tile.row_count % passes;
  alignas(cache_line) std::byte padded[most_stripe_inputs * panel_channels * Values::bytes];
  StripeFetcher fetcher;
  UpcomingFetcher upcoming(tile, ceil_div(static_cast<int>(matrix.inputs), width));
  for (int64_t input = 0; input < matrix.inputs; input += width) {
    const int64_t end = std::min(input + width, matrix.inputs);
    upcoming.advance();
    fetcher.start(
        end < matrix.inputs ? matrix.stripe(strided.first_panel, strided.panels, end, width) : last,
        strided.panels * tile.row_count * (panel_channels / lanes));
    for (int panel = 0, count = 1; panel < strided.panels; panel += count) {
      Columns columns = columns_at(matrix, strided.first_panel + panel, input,
                                   static_cast<int>(end - input), padded);
      if (passes == 1 && columns.halves[0] != padded) {
        const int64_t whole_panels = matrix.outputs / matrix.panel_outputs() - strided.first_panel;
        columns.panels = static_cast<int>(std::min<int64_t>(strided.panels, whole_panels)) - panel;
        columns.panel_bytes = matrix.panel_outputs() * matrix.output_stride;
        columns.accumulator_stride = strided.accumulator_stride();
        if (end < matrix.inputs) columns.ahead = width * matrix.input_stride;
      }
      count = columns.panels;
      float* accumulators = tile.accumulators + panel * strided.accumulator_stride();
      for (int pass = 0, row = 0; pass < passes; ++pass) {
        const int rows = height + (pass < taller ? 1 : 0);
        add_columns_of<Values>(rows, accumulators + row * panel_channels, tile.rows + row, columns,
                               fetcher);
        row += rows;
      }
    }
  }
  for (int panel = 0; panel < strided.panels; ++panel) {
    for (int row = 0; row < tile.row_count; ++row) {
      restore_channel_order<Values>(
          tile.accumulators + panel * strided.accumulator_stride() + row * panel_channels,
          matrix.alternates());
    }
  }
}

template <CodeKind Stored>
struct FloatValues {
  static constexpr int bytes = Stored == CodeKind::float32 ? 4 : 2;
  static constexpr int x_bytes = 4;
  static constexpr int parts = 2;
  static constexpr bool splits_pairs = Stored == CodeKind::bfloat16;

  TURNOUT_INLINE static Ints along(const std::byte* at, int part) {
    if constexpr (Stored == CodeKind::bfloat16) {
      return Ints(part == 0 ? load<Words>(at) << 16 : load<Words>(at) & 0xFFFF0000U);
    } else if constexpr (Stored == CodeKind::float16) {
      return Ints(load_fp16(at + part * lanes * bytes));
    } else {
      return load<Ints>(at + part * lanes * bytes);
    }
  }
  TURNOUT_INLINE static Ints across(const std::byte* at, int64_t /*stride*/, int v) {
    return along(at, v);
  }
  TURNOUT_INLINE static Floats dot(Floats acc, Ints weights, Ints x) {
    return multiply_add(Floats(weights), Floats(x), acc);
  }
};

inline Stripe first_stripe(const StridedTile& tile) {
  if (tile.panels == 0) return {};
  if (!tile.matrix.is_transposed()) return rows_at(tile, 0);
  return tile.matrix.stripe(tile.first_panel, tile.panels, 0, stripe_inputs(tile.rows));
}

template <class Values>
void multiply_strided(const Tile& tile, const StridedTile& strided, const StridedTile& next) {
  for (int panel = 0; panel < strided.panels; ++panel) {
    std::fill_n(tile.accumulators + panel * strided.accumulator_stride(),
                tile.row_count * panel_channels, 0.0F);
  }
  strided.matrix.is_transposed() ? multiply_columns<Values>(tile, strided, first_stripe(next))
                                 : multiply_rows<Values>(tile, strided, first_stripe(next));
}

/// For float32 operands, which every instruction set has.
inline void multiply_floats_strided(const Tile& tile, const StridedTile& strided,
                                    const StridedTile& next) {
  const CodeKind code = tile.gemm->weight.code;
  if (code == CodeKind::bfloat16) {
    multiply_strided<FloatValues<CodeKind::bfloat16>>(tile, strided, next);
  } else if (code == CodeKind::float16) {
    multiply_strided<FloatValues<CodeKind::float16>>(tile, strided, next);
  } else {
    multiply_strided<FloatValues<CodeKind::float32>>(tile, strided, next);
  }
}

}  // namespace
}  // namespace turnout::cpu
