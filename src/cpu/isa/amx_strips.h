// GGUF's formats with int8_group on AMX. The tile unit gives each group's exact sums, two groups
// ahead of the vector units, which scale them by the operations of multiply_strips.h. So a row has
// the same bits on both.
#pragma once

#include "cpu/isa/amx_tiles.h"
#include "cpu/simd/strip_chunk.h"

namespace turnout::cpu {
namespace {

/// Up to 16 rows, passing over one chunk. `Rows` is their number, rounded up.
template <Arithmetic A, int Rows>
class StripPass {
 public:
  __attribute__((noinline)) static void run(const StripChunk& chunk, int first_row) {
    StripPass pass;
    const int count = std::min(Rows, chunk.tile->row_count - first_row);
    for (int r = 0; r < Rows; ++r) {  // A tile load needs evenly spaced rows.
      const std::byte* source = chunk.tile->rows[first_row + std::min(r, count - 1)] +
                                chunk.first_run * int64_t{sizeof(RunRecord)};
      for (int run = 0; run < chunk.runs; ++run)
        store(&pass.records_[run][r], load<Ints>(source + run * sizeof(RunRecord)));
    }
    Prefetcher prefetcher = chunk.prefetcher(chunk.runs * run_groups * half_channels / lanes);
    float* accumulators =
        chunk.tile->accumulators + first_row * panel_channels + chunk.half * half_channels;
    TURNOUT_KEEP_LOOP
    for (int first = 0; first < half_channels; first += lanes)
      pass.multiply(accumulators + first, count, chunk, first, prefetcher);
  }

 private:
  static constexpr int run_groups = run_inputs / A.group;
  static constexpr int lead = 2;

  TURNOUT_INLINE void multiply(float* accumulators, int count, const StripChunk& chunk, int first,
                               Prefetcher& prefetcher) {
    const int groups = chunk.runs * run_groups;
    Floats totals[Rows];
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r)
      totals[r] = load<Floats>(accumulators + std::min(r, count - 1) * panel_channels);
    TURNOUT_KEEP_LOOP
    for (int group = -lead; group < groups; ++group) {
      if (group + lead < groups) sum_group(group + lead, chunk.codes + first * 4);
      if (group < 0) continue;
      prefetcher.advance();
      scale_group(totals, group, *chunk.scales, first);
    }
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      if (r < count) store(accumulators + r * panel_channels, totals[r]);
    }
  }

  /// Tile registers are not renamed, so consecutive groups take different ones.
  TURNOUT_INLINE void sum_group(unsigned group, const std::byte* operands) {
    const int8_t* rows = records_[group / run_groups][0].codes + group % run_groups * A.group;
    const std::byte* weights = operands + group * (A.group / step_inputs * line_bytes);
    order_memory();
    if (group % 2 == 0) {
      _tile_zero(0);
      _tile_loadd(4, rows, sizeof(RunRecord));
      _tile_loadd(6, weights, line_bytes);
      _tile_dpbssd(0, 4, 6);
      _tile_stored(0, sums_[group % 4], sizeof(Ints));
    } else {
      _tile_zero(1);
      _tile_loadd(5, rows, sizeof(RunRecord));
      _tile_loadd(7, weights, line_bytes);
      _tile_dpbssd(1, 5, 7);
      _tile_stored(1, sums_[group % 4], sizeof(Ints));
    }
    order_memory();
  }

  TURNOUT_INLINE void scale_group(Floats (&totals)[Rows], unsigned group, const StripScales& of,
                                  int first) const {
    const auto scales = load<Floats>(of.scales[group] + first);
    const Floats minimums = A.has_minimums ? load<Floats>(of.minimums[group] + first) : Floats{};
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const RunRecord& record = records_[group / run_groups][r];
      const Floats scaled = to_floats(sums_[group % 4][r]) * scales;
      totals[r] = multiply_add(scaled, splat(record.scale), totals[r]);
      const float total = run_groups == 1 ? record.sum : record.half_sums[group % 2];
      if (A.has_minimums) totals[r] = multiply_add(minimums, splat(total), totals[r]);
    }
  }

  RunRecord records_[chunk_runs][tile_rows];
  Ints sums_[4][tile_rows];
};

struct StripOnTiles {
  template <Format F>
  __attribute__((noinline)) static void run(const Tile& tile, int half, UpcomingFetcher& fetcher) {
    using Decoder = StripDecoder<F>;
    constexpr Arithmetic plain = arithmetic_of(Decoder::block);
    // The operands are signed, so that formats which differ only in their centre share their code.
    constexpr Arithmetic arithmetic = {plain.group, false, plain.has_minimums, false};
    const int passes = ceil_div(tile.row_count, tile_rows);
    const int height = round_up(ceil_div(tile.row_count, passes), 4);
    configure_tiles(height, plain.group);
    alignas(cache_line) std::byte operands[chunk_runs * Expanded<1>::run_bytes];
    for_each_chunk<Decoder>(tile, half, [&](StripChunk& chunk) {
      expand<Decoder, 1, centre_of(Decoder::block)>(operands, chunk, passes);
      for (int row = 0; row < tile.row_count; row += height, chunk.ahead += chunk.share) {
        fetcher.advance();
        const int rows = std::min(height, tile.row_count - row);
        (rows > 12 ? StripPass<arithmetic, 16>::run
                   : (rows > 8 ? StripPass<arithmetic, 12>::run : StripPass<arithmetic, 8>::run))(
            chunk, row);
      }
    });
    _tile_release();
  }
};

}  // namespace
}  // namespace turnout::cpu
