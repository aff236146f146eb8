// The micro-kernel for every operand type and instruction set. Only GGUF's formats with integer
// operands have another, in multiply_strips.h.
//
// Each output has its own lane and takes its inputs in order, and operands are exact however they
// are decoded. So its bits do not depend on the register tile's shape, which makes it
// batch-invariant.
#pragma once

#include "cpu/simd/chunk.h"
#include "cpu/simd/dot.h"
#include "cpu/simd/multiply_strips.h"

namespace turnout::cpu {
namespace {

/// With up to this many rows, a group is so little work that any extra instruction in it shows.
constexpr int fewest_rows = 2;

/// Whether decoding costs so little that each register tile repeats it, even for many rows.
template <class Decoder>
constexpr bool decodes_cheaply = std::is_base_of_v<Nibbles, Decoder> ||
                                 (std::is_same_v<Decoder, Fp16ToFloat> && converts_fp16);
template <int Parts>
constexpr bool decodes_cheaply<Plain<Parts>> = true;

/// `Rows` rows times `pairs` pairs of vectors. A pair has one vector in each half of the panel.
template <class Dot, WeightDecoder Decoder, int Rows>
struct RegisterTile {
  static constexpr int pairs = std::min(tile_pairs(Rows), half_channels / lanes);
  static constexpr int vectors = 2 * pairs;
  static constexpr int strips = half_channels / (pairs * lanes);
  static constexpr int x_step_bytes = Dot::parts * 4;
  /// Few rows are bound by memory, which streams best when prefetches come 8 lines at a time.
  static constexpr int steps_per_prefetch =
      std::clamp(Rows <= 4 ? 8 * cache_line * strips / Decoder::step_bytes : 8, 1,
                 Dot::fewest_inputs / step_inputs);

  const std::byte* rows[Rows];
  int64_t first;  ///< The tile's first channel within each half.
  Ints zeros[vectors];
  const std::byte* step;
  int64_t x_offset;
  int64_t run_scales;  ///< Their offset in a row.
  Prefetcher prefetcher;

  /// Counted from `first`.
  static constexpr int channel(int v) { return v % 2 * half_channels + v / 2 * lanes; }

  TURNOUT_INLINE void multiply_step(typename Dot::Partial (&acc)[Rows][vectors]) {
    TURNOUT_UNROLL
    for (int part = 0; part < Dot::parts; ++part) {
      Ints weights[vectors];
      TURNOUT_UNROLL
      for (int v = 0; v < vectors; ++v) {
        weights[v] = Decoder::get(step, v % 2, v / 2 * lanes, part, zeros[v]);
      }
      TURNOUT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        TURNOUT_UNROLL
        for (int v = 0; v < vectors; ++v) {
          acc[r][v] = Dot::dot(acc[r][v], weights[v], rows[r] + x_offset + part * 4);
        }
      }
    }
    step += Decoder::step_bytes;
    x_offset += x_step_bytes;
  }

  TURNOUT_INLINE void accumulate(typename Dot::Partial (&acc)[Rows][vectors], int inputs) {
    const int64_t end = x_offset + inputs / step_inputs * x_step_bytes;
    // For one row with AVX-512, a branch for each step and prefetch would bound the speed.
    if constexpr (Rows == 1 && vector_bytes == 64) {
      TURNOUT_KEEP_LOOP
      do {
        prefetcher.advance<steps_per_prefetch * Decoder::step_bytes / (cache_line * strips)>();
        TURNOUT_UNROLL
        for (int i = 0; i < steps_per_prefetch; ++i) multiply_step(acc);
      } while (x_offset != end);
      return;
    }
    // If these loops are unrolled, GCC reorders the integer additions until registers spill.
    TURNOUT_KEEP_LOOP
    do {
      prefetcher.advance();
      const int64_t pause = x_offset + steps_per_prefetch * x_step_bytes;
      TURNOUT_KEEP_LOOP
      do {
        multiply_step(acc);
      } while (x_offset != pause);
    } while (x_offset != end);
  }

  TURNOUT_INLINE void accumulate_group(typename Dot::Accumulator (&acc)[Rows][vectors],
                                       int inputs) {
    if constexpr (std::is_same_v<typename Dot::Accumulator, typename Dot::Partial>) {
      accumulate(acc, inputs);
    } else {
      for (int done = 0; done < inputs; done += 32) {
        typename Dot::Partial partials[Rows][vectors] = {};
        const int64_t scale = run_scales + (x_offset >> 3);
        accumulate(partials, 32);
        TURNOUT_UNROLL
        for (int r = 0; r < Rows; ++r) {
          TURNOUT_UNROLL
          for (int v = 0; v < vectors; ++v) {
            acc[r][v] = Dot::join(acc[r][v], partials[r][v], rows[r] + scale);
          }
        }
      }
    }
  }

  template <class Change>
  TURNOUT_INLINE static void for_each_pair(typename Dot::Accumulator (&acc)[Rows][vectors],
                                           Change change) {
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      TURNOUT_UNROLL
      for (int v = 0; v < vectors; v += 2) change(acc[r][v], acc[r][v + 1]);
    }
  }

  TURNOUT_INLINE void start_group(typename Dot::Accumulator (&acc)[Rows][vectors], int64_t word,
                                  const std::byte* stored_zeros) {
    TURNOUT_UNROLL
    for (int v = 0; v < vectors; ++v) {
      const std::byte* stored = stored_zeros == nullptr ? nullptr : stored_zeros + channel(v);
      zeros[v] = Decoder::zeros(stored);
      TURNOUT_UNROLL
      for (int r = 0; r < Rows; ++r) acc[r][v] = Dot::start(rows[r] + word, stored);
    }
    for_each_pair(acc, Dot::before_group);
  }

  TURNOUT_INLINE void run_group(const Chunk& chunk, int group, int64_t word, bool word_is_scale,
                                float* accumulators) {
    typename Dot::Accumulator acc[Rows][vectors];
    // A separate call for null lets the compiler start all of a row's accumulators from one value.
    if (chunk.zeros == nullptr) [[likely]] {
      start_group(acc, word, nullptr);
    } else {
      start_group(acc, word, chunk.zeros_of(group, first));
    }
    step = chunk.codes + group * chunk.group_bytes + first * Decoder::channel_bytes;
    accumulate_group(acc, chunk.inputs_of(group));
    for_each_pair(acc, Dot::after_group);
    const float* group_scales = chunk.scales + group * panel_channels + first;
    accumulators += first;
    TURNOUT_UNROLL
    for (int v = 0; v < vectors; ++v) {
      const auto scales = load<Floats>(group_scales + channel(v));
      TURNOUT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Dot::add(accumulators + r * panel_channels + channel(v), acc[r][v], scales,
                 word_is_scale ? rows[r] + word : nullptr);
      }
    }
  }

  TURNOUT_INLINE static void clear(float* accumulators) {
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r, accumulators += panel_channels) {
      TURNOUT_UNROLL
      for (int i = 0; i < panel_channels; i += lanes) store(accumulators + i, Ints{});
    }
  }

  /// Multiplies `Rows` rows by the chunk into their accumulators. Meanwhile it prefetches `share`
  /// bytes of the panel, from offset `ahead`.
  __attribute__((noinline)) static void run(const Tile& tile, const Chunk& chunk, int first_row,
                                            int64_t ahead, int share, UpcomingFetcher& fetcher) {
    RegisterTile self;
    TURNOUT_UNROLL
    for (int r = 0; r < Rows; ++r) self.rows[r] = tile.rows[first_row + r];
    self.prefetcher =
        Prefetcher(tile, ahead, share, chunk.inputs / (step_inputs * steps_per_prefetch) * strips);
    self.run_scales = tile.gemm->run_scales_offset;
    const int64_t words = tile.gemm->group_words_offset + chunk.first_group * 4;
    const bool word_is_scale = tile.gemm->has_block_scales;
    float* accumulators = tile.accumulators + first_row * panel_channels;
    if (chunk.first_input == 0) clear(accumulators);
    if (Rows <= fewest_rows) fetcher.advance();
    for (int strip = 0; strip < strips; ++strip) {
      self.first = strip * pairs * lanes;
      self.x_offset = chunk.first_input * Dot::parts;
      for (int group = 0; chunk.has(group); ++group) {
        if (Rows > fewest_rows) fetcher.advance();
        self.run_group(chunk, group, words + group * 4, word_is_scale, accumulators);
        // Without the fence, GCC tries to keep the tile's accumulators in registers from one group
        // to the next, and spills them to the stack.
        if (Rows > fewest_rows) std::atomic_signal_fence(std::memory_order_seq_cst);
      }
    }
  }
};

/// Runs the tile of exactly `rows` rows, which is at most `Most`.
template <class Dot, WeightDecoder Decoder, int Most>
TURNOUT_INLINE void run_tile(int rows, const Tile& tile, const Chunk& chunk, int first_row,
                             int64_t ahead, int share, UpcomingFetcher& fetcher) {
  if constexpr (Most > 1) {
    if (rows < Most) {
      return run_tile<Dot, Decoder, Most - 1>(rows, tile, chunk, first_row, ahead, share, fetcher);
    }
  }
  RegisterTile<Dot, Decoder, Most>::run(tile, chunk, first_row, ahead, share, fetcher);
}

/// Passes over a chunk with tiles of nearly equal height.
template <class Dot, WeightDecoder Decoder, int Most>
void run_tiles(const Tile& tile, const Chunk& chunk, UpcomingFetcher& fetcher) {
  const int passes = ceil_div(tile.row_count, Most);
  const int rows = tile.row_count / passes;
  const int taller = tile.row_count % passes;
  const int share = ceil_div(chunk.stored_bytes, passes);
  // The first pass reads the whole chunk from memory at once, and the others from L1. So the
  // prefetches, which all passes share, must start beyond the chunk's end.
  int64_t ahead = chunk.prefetch + (chunk.stored_bytes - share);
  for (int pass = 0, row = 0; pass < passes; ++pass, ahead += share) {
    const int height = rows + (pass < taller ? 1 : 0);
    run_tile<Dot, Decoder, Most>(height, tile, chunk, row, ahead, share, fetcher);
    row += height;
  }
}

template <class Dot, WeightDecoder Decoder>
void multiply_as(const Tile& tile) {
  constexpr int direct_rows = decodes_cheaply<Decoder> ? Dot::rows : decoding_rows;
  using Decoded = Plain<Dot::parts>;
  // All of a chunk's scales are read before its first multiplication. With a single pass, the
  // chunk must be short enough that the prefetches have already reached them.
  constexpr int single_pass_inputs = std::min(256, Dot::chunk_inputs);
  // With AVX-512 on Zen 5, int4 chunks of twice the length were up to 7% faster.
  constexpr bool doubles = std::is_base_of_v<Nibbles, Decoder> && vector_bytes == 64;
  constexpr int long_inputs = doubles ? 2 * Int4Dot::chunk_inputs : Dot::chunk_inputs;
  alignas(cache_line) float scales[long_inputs / Dot::fewest_inputs * panel_channels];
  int chunk_inputs = tile.prefetches_into_l1 ? long_inputs : Dot::chunk_inputs;
  if (tile.row_count <= direct_rows) chunk_inputs = single_pass_inputs;
  const int64_t inputs = tile.gemm->weight.inputs;
  const int groups = ceil_div(static_cast<int>(inputs), tile.gemm->weight.group_inputs);
  const int passes = ceil_div(tile.row_count, Dot::rows);
  UpcomingFetcher fetcher(tile, tile.row_count <= fewest_rows ? 1 : groups * passes);
  for (int64_t input = 0; input < inputs; input += chunk_inputs) {
    Chunk chunk = chunk_at(tile, input, chunk_inputs, scales, Decoder::unit);
    if (decodes_cheaply<Decoder> || tile.row_count <= direct_rows) {
      run_tiles<Dot, Decoder, direct_rows>(tile, chunk, fetcher);
    } else if constexpr (!decodes_cheaply<Decoder>) {
      alignas(cache_line) std::byte operands[Dot::chunk_inputs / step_inputs * Decoded::step_bytes];
      chunk.prefetch += chunk.stored_bytes;  // Decoding reads a whole chunk in one burst.
      decode_chunk<Decoder, Dot::parts>(operands, chunk);
      run_tiles<Dot, Decoded, Dot::rows>(tile, chunk, fetcher);
    }
  }
}

/// Writes a strip's exact values into its half of a chunk of float32 operands.
struct DequantizeStrip {
  template <Format F>
  static void run(float* operands, const std::byte* strip, const Chunk& chunk,
                  StripScales& scales) {
    using Decoder = StripDecoder<F>;
    constexpr GgufBlock block = Decoder::block;
    const auto skipped = static_cast<int>(chunk.first_input % StripScales::inputs);
    strip += (chunk.first_input - skipped) / block.inputs * block.bytes * half_channels;
    if (skipped == 0 || block.inputs < StripScales::inputs) {
      Decoder::template read_scales<0>(scales, strip,
                                       std::max(skipped + chunk.inputs, block.inputs));
    }
    for (int input = skipped; input < skipped + chunk.inputs; input += run_inputs) {
      const std::byte* codes = Decoder::run_at(strip, input / run_inputs);
      TURNOUT_KEEP_LOOP
      for (int first = 0; first < half_channels; first += lanes) {
        Words steps[run_steps];
        TURNOUT_UNROLL
        for (int step = 0; step < run_steps; ++step)
          steps[step] = Decoder::whole(codes, step, first);
        TURNOUT_KEEP_LOOP
        for (int step = 0; step < run_steps; ++step) {
          const int at = input + step * step_inputs;
          write_values<block.has_minimums()>(operands + (at - skipped) * panel_channels + first,
                                             steps[step], zero_operand(block), scales,
                                             at / block.group, first);
        }
      }
    }
  }

  template <bool HasMinimums>
  TURNOUT_INLINE static void write_values(float* target, Words step, int zero,
                                          const StripScales& scales, int group, int first) {
    const auto scale = load<Floats>(scales.scales[group] + first);
    const Floats minimum = HasMinimums ? load<Floats>(scales.minimums[group] + first) : Floats{};
    TURNOUT_UNROLL
    for (int i = 0; i < step_inputs; ++i) {
      const Floats code = to_floats(Ints(step >> i * 8 & 0xFF) - zero);
      store(target + i * panel_channels, multiply_add(code, scale, minimum));
    }
  }
};

/// For GGUF's formats with float32 operands.
inline void multiply_dequantized(const Tile& tile) {
  constexpr int chunk_inputs = FloatDot::chunk_inputs / 2;
  const Layout& weight = tile.gemm->weight;
  alignas(cache_line) float operands[chunk_inputs * panel_channels];
  alignas(cache_line) float ones[panel_channels];
  std::fill_n(ones, panel_channels, 1.0F);
  StripScales scales[2];
  const int passes = ceil_div(tile.row_count, FloatDot::rows);
  UpcomingFetcher fetcher(tile, ceil_div(static_cast<int>(weight.inputs), chunk_inputs) * passes);
  Chunk chunk{};
  chunk.group_inputs = chunk_inputs;
  chunk.codes = reinterpret_cast<const std::byte*>(operands);
  chunk.scales = ones;
  chunk.stored_bytes = static_cast<int>(weight.panel_bytes * chunk_inputs / weight.inputs);
  chunk.prefetch =
      weight.panel_bytes;  // Two strips are read at once, so the next panel is fetched.
  for (; chunk.first_input < weight.inputs; chunk.first_input += chunk_inputs) {
    chunk.inputs =
        static_cast<int>(std::min<int64_t>(chunk_inputs, weight.inputs - chunk.first_input));
    for (int half = 0; half < 2; ++half) {
      with_gguf_format<DequantizeStrip>(weight.strip_formats[half], operands + half * half_channels,
                                        half == 0 ? tile.panel : tile.second_strip, chunk,
                                        scales[half]);
    }
    run_tiles<FloatDot, Plain<4>, FloatDot::rows>(tile, chunk, fetcher);
    chunk.prefetch += chunk.stored_bytes;
  }
}

template <class Int4RowDot = Int4Dot, class Int4RunDot = ScaledRunDot<Int4Dot>,
          WeightDecoder Int4Decoder = Nibbles>
void multiply_integers(const Tile& tile) {
  const CodeKind code = tile.gemm->weight.code;
  if (tile.gemm->weight.compute == Compute::int8_group) {
    if (code == CodeKind::gguf) return multiply_strips(tile);
    if (code == CodeKind::uint4) return multiply_as<Int4RunDot, Int4Decoder>(tile);
    return multiply_as<ScaledRunDot<Int8Dot>, Plain<1>>(tile);
  }
  if (code == CodeKind::uint4) return multiply_as<Int4RowDot, Int4Decoder>(tile);
  multiply_as<Int8Dot, Plain<1>>(tile);
}

inline void multiply_floats(const Tile& tile) {
  switch (tile.gemm->weight.code) {
    case CodeKind::float32: return multiply_as<FloatDot, Plain<4>>(tile);
    case CodeKind::bfloat16: return multiply_as<FloatDot, Bf16ToFloat>(tile);
    case CodeKind::float16: return multiply_as<FloatDot, Fp16ToFloat>(tile);
    case CodeKind::uint4: return multiply_as<FloatDot, Int4ToFloat>(tile);
    case CodeKind::int8: return multiply_as<FloatDot, Int8ToFloat>(tile);
    case CodeKind::e4m3: return multiply_as<FloatDot, Fp8ToFloat>(tile);
    case CodeKind::e2m1: return multiply_as<FloatDot, E2m1ToFloat>(tile);
    case CodeKind::gguf: return multiply_dequantized(tile);
  }
}

/// For int8 and float32 operands, which every instruction set has.
inline void multiply(const Tile& tile) {
  tile.gemm->operand == Operand::int8 ? multiply_integers(tile) : multiply_floats(tile);
}

}  // namespace
}  // namespace turnout::cpu
