// Weights in place with contiguous outputs: one output to a lane, as in a packed panel.
//
// Accumulators are kept in memory between stripes and take their inputs in order, so results depend
// on neither the stripes nor the other rows. The policies are those of multiply_strided.h.
#pragma once

#include "cpu/simd/chunk.h"
#include "cpu/simd/transpose.h"

namespace turnout::cpu {
namespace {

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

}  // namespace
}  // namespace turnout::cpu
