// The kernel for GGUF's formats with int8_group. A strip is multiplied 256 inputs at a time. A few
// rows decode its codes in registers, and more rows expand them into L1 first. A group's sum is an
// exact integer either way, and is scaled by the same operations, so the kernel is batch-invariant.
#pragma once

#include "cpu/simd/strip_chunk.h"

namespace turnout::cpu {
namespace {

constexpr int strip_decoding_rows = 2;

template <Arithmetic A, class Operands, int Rows>
struct StripTile {
  static constexpr int parts = A.parts();
  static constexpr int vectors = std::min(2 * tile_pairs(Rows) / parts, half_channels / lanes);
  static constexpr int groups = run_inputs / A.group;

  using Sums = NibblePartial[Rows][vectors][parts];

  TURNOUT_INLINE static void start(Sums& sums, const std::byte* const* rows, int64_t word) {
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Ints centre = A.is_centred ? splat(load<int32_t>(rows[r] + word)) : Ints{};
      TURNOUT_UNROLL
      for (int v = 0; v < vectors; ++v) {
        sums[r][v][0] = NibblePartial{};
        sums[r][v][parts - 1] = NibblePartial(centre);
      }
    }
  }

  TURNOUT_INLINE static NibblePartial dot(NibblePartial sum, Ints weights, Ints x) {
    if constexpr (A.has_wide_codes && !has_narrow_sums) {
      return NibblePartial(dot_bytes(Ints(sum), weights, x));
    }
    sum = dot_nibbles(sum, weights, x);
    pin(sum);
    return sum;
  }

  TURNOUT_INLINE static void multiply_step(Sums& sums, const std::byte* const* rows, int64_t record,
                                           const std::byte* run, int step) {
    Ints weights[vectors][parts];
    TURNOUT_UNROLL
    for (int i = 0; i < vectors * parts; ++i) {
      weights[i / parts][i % parts] = Operands::get(run, step, i / parts * lanes, i % parts);
    }
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Ints x = splat(load<int32_t>(rows[r] + record + step * step_inputs));
      TURNOUT_UNROLL
      for (int i = 0; i < vectors * parts; ++i) {
        NibblePartial& sum = sums[r][i / parts][i % parts];
        sum = dot(sum, weights[i / parts][i % parts], x);
      }
    }
  }

  /// `total` is the offset of the rows' sums over the group.
  TURNOUT_INLINE static void add(float* accumulators, const Sums& sums,
                                 const std::byte* const* rows, int64_t record, int64_t total,
                                 const float* scales, const float* minimums) {
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats x_scale = splat(load<float>(rows[r] + record + offsetof(RunRecord, scale)));
      const Floats x_total = splat(load<float>(rows[r] + record + total));
      TURNOUT_UNROLL
      for (int v = 0; v < vectors; ++v) {
        Ints sum = widen(sums[r][v][0]);
        if constexpr (parts == 2) sum += widen(sums[r][v][1]) * 16;
        float* target = accumulators + r * panel_channels + v * lanes;
        const Floats scaled = to_floats(sum) * load<Floats>(scales + v * lanes);
        Floats result = multiply_add(scaled, x_scale, load<Floats>(target));
        if (A.has_minimums)
          result = multiply_add(load<Floats>(minimums + v * lanes), x_total, result);
        store(target, result);
      }
    }
  }

  __attribute__((noinline)) static void run(const StripChunk& chunk, int first_row) {
    const std::byte* rows[Rows];
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      rows[r] = chunk.tile->rows[first_row + r] + chunk.first_run * int64_t{sizeof(RunRecord)};
    }
    constexpr int sweeps = half_channels / (vectors * lanes);
    const int runs = chunk.runs;
    const int64_t starts = offsetof(RunRecord, starts) + chunk.half * sizeof(RunRecord::starts[0]);
    Prefetcher prefetcher = chunk.prefetcher(runs * sweeps);
    TURNOUT_KEEP_LOOP
    for (int first = 0; first < half_channels; first += vectors * lanes) {
      float* accumulators = chunk.tile->accumulators + first_row * panel_channels +
                            chunk.half * half_channels + first;
      const std::byte* codes = chunk.codes + first * 4;
      const float* scales = chunk.scales->scales[0] + first;
      TURNOUT_KEEP_LOOP
      for (int run = 0; run < runs; ++run) {
        const int64_t record = run * int64_t{sizeof(RunRecord)};
        prefetcher.advance();
        TURNOUT_PIN(accumulators, "+r");  // Or GCC keeps each vector's address on the stack.
        TURNOUT_UNROLL
        for (int group = 0; group < groups; ++group, scales += half_channels) {
          Sums sums;
          start(sums, rows, record + starts + group * 4);
          TURNOUT_UNROLL
          for (int step = 0; step < run_steps / groups; ++step) {
            multiply_step(sums, rows, record, Operands::run_at(codes, run),
                          group * run_steps / groups + step);
          }
          const int64_t total =
              groups == 1 ? offsetof(RunRecord, sum) : offsetof(RunRecord, half_sums) + group * 4;
          add(accumulators, sums, rows, record, total, scales,
              scales + offsetof(StripScales, minimums) / sizeof(float));
          // Without the fence, GCC tries to keep the accumulators in registers, and spills them.
          if (Rows > 1) std::atomic_signal_fence(std::memory_order_seq_cst);
        }
      }
    }
  }
};

/// Runs the tile of exactly `rows` rows, which is from `Fewest` to `Most`.
template <Arithmetic A, class Operands, int Fewest, int Most>
TURNOUT_INLINE void run_strip_tile(int rows, const StripChunk& chunk, int first_row) {
  if constexpr (Most > Fewest) {
    if (rows < Most) return run_strip_tile<A, Operands, Fewest, Most - 1>(rows, chunk, first_row);
  }
  StripTile<A, Operands, Most>::run(chunk, first_row);
}

/// Passes over expanded operands with tiles of nearly equal height.
template <Arithmetic A>
__attribute__((noinline)) void run_strip_tiles(StripChunk& chunk, int passes,
                                               UpcomingFetcher& fetcher) {
  constexpr int fewest = std::min(strip_decoding_rows + 1, (float_rows + 1) / 2);
  const int rows = chunk.tile->row_count / passes;
  const int taller = chunk.tile->row_count % passes;
  for (int pass = 0, row = 0; pass < passes; ++pass, chunk.ahead += chunk.share) {
    const int height = rows + (pass < taller ? 1 : 0);
    fetcher.advance();
    run_strip_tile<A, Expanded<A.parts()>, fewest, float_rows>(height, chunk, row);
    row += height;
  }
}

struct MultiplyStrip {
  template <Format F>
  __attribute__((noinline)) static void run(const Tile& tile, int half, UpcomingFetcher& fetcher) {
    using Decoder = StripDecoder<F>;
    constexpr Arithmetic arithmetic = arithmetic_of(Decoder::block);
    const int passes = ceil_div(tile.row_count, float_rows);
    alignas(cache_line) std::byte operands[chunk_runs * Expanded<arithmetic.parts()>::run_bytes];
    for_each_chunk<Decoder>(tile, half, [&](StripChunk& chunk) {
      if (tile.row_count <= strip_decoding_rows) {
        fetcher.advance();
        run_strip_tile<arithmetic, Decoder, 1, strip_decoding_rows>(tile.row_count, chunk, 0);
      } else {
        expand<Decoder, arithmetic.parts()>(operands, chunk, passes);
        run_strip_tiles<arithmetic>(chunk, passes, fetcher);
      }
    });
  }
};

inline void multiply_strips(const Tile& tile) {
  multiply_both_strips<MultiplyStrip>(tile, ceil_div(tile.row_count, float_rows));
}

}  // namespace
}  // namespace turnout::cpu
