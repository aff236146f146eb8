// The one micro-kernel, for every format, kind of product and instruction set.
//
// Each output has its own lane and takes its inputs in order, and operands are exact however they
// are decoded. So its bits cannot depend on the shape of the register tile that computes it.
#pragma once

#include "cpu/simd/arithmetic.h"
#include "cpu/simd/chunk.h"

namespace turnout::cpu {
namespace {

/// With no more rows than this, a group is too little work to bear any bookkeeping.
constexpr int fewest_rows = 2;

/// `Rows` rows times `Pairs` pairs of vectors. A pair has one vector in each half of the panel.
template <class Products, class Codes, int Rows>
struct RegisterTile {
  static constexpr int pairs = std::min(tile_pairs(Rows), half_channels / lanes);
  static constexpr int vectors = 2 * pairs;
  static constexpr int strips = half_channels / (pairs * lanes);
  static constexpr int x_step_bytes = Products::parts * 4;
  /// Few rows are bound by memory, which streams best when prefetches come 8 lines at a time.
  static constexpr int steps_per_prefetch =
      std::clamp(Rows <= 4 ? 8 * cache_line * strips / Codes::step_bytes : 8, 1,
                 Products::fewest_inputs / step_inputs);

  const std::byte* rows[Rows];
  int64_t first;  ///< The tile's first channel within each half.
  Ints zeros[vectors];
  const std::byte* step;
  int64_t x_offset;
  int64_t run_scales;  ///< Their offset in a row.
  Prefetcher prefetcher;

  /// Counted from `first`.
  static constexpr int channel(int v) { return v % 2 * half_channels + v / 2 * lanes; }

  TURNOUT_INLINE void multiply_step(typename Products::Partial (&sums)[Rows][vectors]) {
    TURNOUT_UNROLL
    for (int part = 0; part < Products::parts; ++part) {
      Ints weights[vectors];
      TURNOUT_UNROLL
      for (int v = 0; v < vectors; ++v) {
        weights[v] = Codes::get(step, v % 2, v / 2 * lanes, part, zeros[v]);
      }
      TURNOUT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        TURNOUT_UNROLL
        for (int v = 0; v < vectors; ++v) {
          sums[r][v] = Products::dot(sums[r][v], weights[v], rows[r] + x_offset + part * 4);
        }
      }
    }
    step += Codes::step_bytes;
    x_offset += x_step_bytes;
  }

  TURNOUT_INLINE void accumulate(typename Products::Partial (&sums)[Rows][vectors], int inputs) {
    const int64_t end = x_offset + inputs / step_inputs * x_step_bytes;
    // Unrolled, integer sums get reordered until they spill.
    TURNOUT_KEEP_LOOP
    do {
      prefetcher.advance();
      const int64_t pause = x_offset + steps_per_prefetch * x_step_bytes;
      TURNOUT_KEEP_LOOP
      do {
        multiply_step(sums);
      } while (x_offset != pause);
    } while (x_offset != end);
  }

  TURNOUT_INLINE void sum_group(typename Products::Sum (&sums)[Rows][vectors], int inputs) {
    if constexpr (std::is_same_v<typename Products::Sum, typename Products::Partial>) {
      accumulate(sums, inputs);
    } else {
      for (int done = 0; done < inputs; done += 32) {
        typename Products::Partial partials[Rows][vectors] = {};
        const int64_t scale = run_scales + (x_offset >> 3);
        accumulate(partials, 32);
        TURNOUT_UNROLL
        for (int r = 0; r < Rows; ++r) {
          TURNOUT_UNROLL
          for (int v = 0; v < vectors; ++v) {
            sums[r][v] = Products::join(sums[r][v], partials[r][v], rows[r] + scale);
          }
        }
      }
    }
  }

  template <class Change>
  TURNOUT_INLINE static void for_each_pair(typename Products::Sum (&sums)[Rows][vectors],
                                           Change change) {
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      TURNOUT_UNROLL
      for (int v = 0; v < vectors; v += 2) change(sums[r][v], sums[r][v + 1]);
    }
  }

  TURNOUT_INLINE void start_group(typename Products::Sum (&sums)[Rows][vectors], int64_t term,
                                  const std::byte* stored_zeros) {
    TURNOUT_UNROLL
    for (int v = 0; v < vectors; ++v) {
      const std::byte* stored = stored_zeros == nullptr ? nullptr : stored_zeros + channel(v);
      zeros[v] = Codes::zeros(stored);
      TURNOUT_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = Products::start(rows[r] + term, stored);
    }
    for_each_pair(sums, Products::before_group);
  }

  TURNOUT_INLINE void run_group(const Chunk& chunk, int group, int64_t term, bool term_is_scale,
                                float* totals) {
    typename Products::Sum sums[Rows][vectors];
    // Without zero points, a row's sums all start alike, and the compiler can see it.
    if (chunk.zeros == nullptr) [[likely]] {
      start_group(sums, term, nullptr);
    } else {
      start_group(sums, term, chunk.zeros_of(group, first));
    }
    step = chunk.codes + group * chunk.group_bytes + first * Codes::channel_bytes;
    sum_group(sums, chunk.inputs_of(group));
    for_each_pair(sums, Products::after_group);
    const float* group_scales = chunk.scales + group * panel_channels + first;
    totals += first;
    TURNOUT_UNROLL
    for (int v = 0; v < vectors; ++v) {
      const auto scales = load<Floats>(group_scales + channel(v));
      TURNOUT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Products::add(totals + r * panel_channels + channel(v), sums[r][v], scales,
                      term_is_scale ? rows[r] + term : nullptr);
      }
    }
  }

  TURNOUT_INLINE static void clear(float* totals) {
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r, totals += panel_channels) {
      TURNOUT_UNROLL
      for (int i = 0; i < panel_channels; i += lanes) store(totals + i, Ints{});
    }
  }

  /// Adds the chunk's products to the totals of `Rows` rows, and prefetches `share` bytes.
  __attribute__((noinline)) static void run(const Tile& tile, const Chunk& chunk, int first_row,
                                            int64_t ahead, int share, UpcomingFetcher& fetcher) {
    RegisterTile self;
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) self.rows[r] = tile.rows[first_row + r];
    self.prefetcher =
        Prefetcher(tile, ahead, share, chunk.inputs / (step_inputs * steps_per_prefetch) * strips);
    self.run_scales = tile.product->run_scales_offset;
    const int64_t terms = tile.product->terms_offset + chunk.first_group * 4;
    const bool term_is_scale = tile.product->has_block_scales;
    float* totals = tile.sums + first_row * panel_channels;
    if (chunk.first_input == 0) clear(totals);
    if (Rows <= fewest_rows) fetcher.advance();
    for (int strip = 0; strip < strips; ++strip) {
      self.first = strip * pairs * lanes;
      self.x_offset = chunk.first_input * Products::parts;
      for (int group = 0; chunk.has(group); ++group) {
        if (Rows > fewest_rows) fetcher.advance();
        self.run_group(chunk, group, terms + group * 4, term_is_scale, totals);
        // Or GCC keeps the totals in registers that it does not have, and copies them to the stack.
        if (Rows > fewest_rows) std::atomic_signal_fence(std::memory_order_seq_cst);
      }
    }
  }
};

/// Runs the tile of exactly `rows` rows, which is at most `Most`.
template <class Products, class Codes, int Most>
TURNOUT_INLINE void run_tile(int rows, const Tile& tile, const Chunk& chunk, int first_row,
                             int64_t ahead, int share, UpcomingFetcher& fetcher) {
  if constexpr (Most > 1) {
    if (rows < Most) {
      return run_tile<Products, Codes, Most - 1>(rows, tile, chunk, first_row, ahead, share,
                                                 fetcher);
    }
  }
  RegisterTile<Products, Codes, Most>::run(tile, chunk, first_row, ahead, share, fetcher);
}

/// Passes over a chunk with tiles of nearly equal height.
template <class Products, class Codes, int Most>
void run_tiles(const Tile& tile, const Chunk& chunk, UpcomingFetcher& fetcher) {
  const int passes = ceil_div(tile.row_count, Most);
  const int rows = tile.row_count / passes;
  const int taller = tile.row_count % passes;
  const int share = ceil_div(chunk.stored_bytes, passes);
  // Only the first pass reads the chunk from beyond L1, so the others must run ahead of its end.
  int64_t ahead = chunk.prefetch + (chunk.stored_bytes - share);
  for (int pass = 0, row = 0; pass < passes; ++pass, ahead += share) {
    const int height = rows + (pass < taller ? 1 : 0);
    run_tile<Products, Codes, Most>(height, tile, chunk, row, ahead, share, fetcher);
    row += height;
  }
}

template <class Products, class Codes>
void multiply_as(const Tile& tile) {
  constexpr int direct_rows = Codes::is_cheap ? Products::rows : decoding_rows;
  using Expanded = Plain<Products::parts>;
  // A chunk's scales are decoded first, so with a single pass they must lie behind the prefetches.
  constexpr int single_pass_inputs = std::min(256, Products::chunk_inputs);
  // With AVX-512 on Zen 5, int4 chunks of twice the length were up to 7% faster.
  constexpr bool doubles = std::is_base_of_v<Nibbles, Codes> && vector_bytes == 64;
  constexpr int long_inputs = doubles ? 2 * NibbleProducts::chunk_inputs : Products::chunk_inputs;
  alignas(cache_line) float scales[long_inputs / Products::fewest_inputs * panel_channels];
  int chunk_inputs = tile.prefetches_into_l1 ? long_inputs : Products::chunk_inputs;
  if (tile.row_count <= direct_rows) chunk_inputs = single_pass_inputs;
  const int64_t inputs = tile.product->weight.inputs;
  const int groups = ceil_div(static_cast<int>(inputs), tile.product->weight.group_inputs);
  const int passes = ceil_div(tile.row_count, Products::rows);
  UpcomingFetcher fetcher(tile, tile.row_count <= fewest_rows ? 1 : groups * passes);
  for (int64_t input = 0; input < inputs; input += chunk_inputs) {
    Chunk chunk = chunk_at(tile, input, chunk_inputs, scales, Codes::unit);
    if (Codes::is_cheap || tile.row_count <= direct_rows) {
      run_tiles<Products, Codes, direct_rows>(tile, chunk, fetcher);
    } else if constexpr (!Codes::is_cheap) {
      alignas(cache_line)
          std::byte operands[Products::chunk_inputs / step_inputs * Expanded::step_bytes];
      chunk.prefetch += chunk.stored_bytes;  // Expanding reads the next chunk in one burst.
      expand<Codes, Products::parts>(operands, chunk);
      run_tiles<Products, Expanded, Products::rows>(tile, chunk, fetcher);
    }
  }
}

/// For int8 and float32 operands, which every instruction set has.
template <class Int4Products = NibbleProducts, class Int4Runs = ScaledRuns<NibbleProducts>,
          class Int4Codes = Nibbles>
void multiply(const Tile& tile) {
  const Format format = tile.product->weight.format;
  if (tile.product->weight.compute == Compute::int8_group) {
    if (format == Format::int4) return multiply_as<Int4Runs, Int4Codes>(tile);
    return multiply_as<ScaledRuns<ByteProducts>, Plain<1>>(tile);
  }
  if (tile.product->operand == Operand::int8) {
    if (format == Format::int4) return multiply_as<Int4Products, Int4Codes>(tile);
    return multiply_as<ByteProducts, Plain<1>>(tile);
  }
  switch (format) {
    case Format::float32: return multiply_as<FloatProducts, Plain<4>>(tile);
    case Format::bfloat16: return multiply_as<FloatProducts, Bf16ToFloat>(tile);
    case Format::float16: return multiply_as<FloatProducts, Fp16ToFloat>(tile);
    case Format::int4: return multiply_as<FloatProducts, Int4ToFloat>(tile);
    case Format::int8: return multiply_as<FloatProducts, Int8ToFloat>(tile);
    case Format::fp8:
    case Format::fp8_block: return multiply_as<FloatProducts, Fp8ToFloat>(tile);
    case Format::mxfp4:
    case Format::nvfp4: return multiply_as<FloatProducts, E2m1ToFloat>(tile);
  }
}

}  // namespace
}  // namespace turnout::cpu
