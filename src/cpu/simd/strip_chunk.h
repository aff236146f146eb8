// The walk over a panel in GGUF's formats, 256 inputs of one strip at a time.
#pragma once

#include "cpu/simd/chunk.h"
#include "cpu/simd/decode_strips.h"

namespace turnout::cpu {
namespace {

constexpr int chunk_runs = StripScales::inputs / run_inputs;

/// Operands that a `StripDecoder` has written out, as [run, step, part, channel].
template <int Parts>
struct Expanded {
  static constexpr int run_bytes = run_steps * Parts * line_bytes;

  static constexpr int offset_of(int step, int first, int part) {
    return (step * Parts + part) * line_bytes + first * 4;
  }
  TURNOUT_INLINE static Ints get(const std::byte* run, int step, int first, int part) {
    return load<Ints>(run + offset_of(step, first, part));
  }
  TURNOUT_INLINE static const std::byte* run_at(const std::byte* operands, int run) {
    return operands + run * run_bytes;
  }
};

/// Up to 256 inputs of one strip.
struct StripChunk {
  const Tile* tile;
  int half;
  const std::byte* codes;
  const StripScales* scales;
  int64_t first_run;
  int runs;
  const std::byte* ahead;  ///< Where the next pass starts to prefetch.
  int share;               ///< The bytes that it prefetches.

  TURNOUT_INLINE Prefetcher prefetcher(int advances) const {
    const std::byte* strip = half == 0 ? tile->panel : tile->second_strip;
    return {ahead,
            strip + tile->gemm->weight.strip_bytes[half],
            half == 0 ? tile->second_strip : tile->next_panel,
            share,
            advances,
            tile->prefetches_into_l1};
  }
};

/// Decodes a chunk once for several passes, with `Less` taken off each byte, and points it there.
template <class Decoder, int Parts, uint8_t Less = 0>
TURNOUT_INLINE void expand(std::byte* operands, StripChunk& chunk, int passes) {
  using Unsigned = uint8_t __attribute__((vector_size(vector_bytes)));
  std::byte* target = operands;
  for (int run = 0; run < chunk.runs; ++run, target += Expanded<Parts>::run_bytes) {
    const std::byte* codes = Decoder::run_at(chunk.codes, run);
    TURNOUT_KEEP_LOOP
    for (int first = 0; first < half_channels; first += lanes) {
      Ints values[run_steps * Parts];  // All are decoded first, as the stores could alias them.
      TURNOUT_UNROLL
      for (int i = 0; i < run_steps * Parts; ++i) {
        values[i] = Ints(Unsigned(Decoder::get(codes, i / Parts, first, i % Parts)) - Less);
      }
      TURNOUT_UNROLL
      for (int i = 0; i < run_steps * Parts; ++i) {
        store(target + Expanded<Parts>::offset_of(i / Parts, first, i % Parts), values[i]);
      }
    }
  }
  chunk.codes = operands;
  chunk.ahead += chunk.share - prefetch_bytes;  // The next chunk too will be read in one burst.
  chunk.share = ceil_div(chunk.share, passes);
}

template <class Decoder, class Work>
TURNOUT_INLINE void for_each_chunk(const Tile& tile, int half, Work work) {
  constexpr GgufBlock block = Decoder::block;
  const int64_t runs = tile.gemm->weight.inputs / run_inputs;
  StripScales scales;
  const std::byte* blocks = half == 0 ? tile.panel : tile.second_strip;
  for (int64_t first_run = 0; first_run < runs; first_run += chunk_runs) {
    const auto count = static_cast<int>(std::min<int64_t>(chunk_runs, runs - first_run));
    const int bytes = count * run_inputs / block.inputs * block.bytes * half_channels;
    StripChunk chunk = {&tile, half, blocks, &scales, first_run, count, blocks + prefetch_bytes,
                        bytes};
    Decoder::template read_scales<centre_of(block)>(scales, blocks, count * run_inputs);
    work(chunk);
    blocks += bytes;
  }
}

/// `Kernel::run<format>` takes a strip, and advances the fetcher in each pass over each chunk.
template <class Kernel>
void multiply_both_strips(const Tile& tile, int passes) {
  const Layout& weight = tile.gemm->weight;
  const int chunks = ceil_div(static_cast<int>(weight.inputs), StripScales::inputs);
  UpcomingFetcher fetcher(tile, 2 * chunks * passes);
  std::fill_n(tile.accumulators, tile.row_count * panel_channels, 0.0F);
  for (int half = 0; half < 2; ++half) {
    with_gguf_format<Kernel>(weight.strip_formats[half], tile, half, fetcher);
  }
}

}  // namespace
}  // namespace turnout::cpu
