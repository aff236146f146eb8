// A panel is multiplied a chunk of inputs at a time, so that the weights stay in L1 while every
// tile of rows passes over them.
#pragma once

#include "cpu/simd/decode.h"

namespace turnout::cpu {
namespace {

/// How far ahead the kernels prefetch. Timed on Zen 5, 2 and 4 KiB were
/// slower, and 16 KiB no faster.
constexpr int prefetch_bytes = 8192;

/// Prefetches a range at an even pace through the work on a chunk, so that memory and arithmetic
/// overlap however many rows there are. Past the panel's end, it goes on in the next panel.
class Prefetcher {
 public:
  Prefetcher() = default;
  /// `start` counts from the panel's first byte.
  TURNOUT_INLINE Prefetcher(const Tile& tile, int64_t start, int bytes, int advances)
      : Prefetcher(tile.panel + start, tile.panel + tile.gemm->weight.panel_bytes, tile.next_panel,
                   bytes, advances, tile.prefetches_into_l1) {}
  TURNOUT_INLINE Prefetcher(const std::byte* start, const std::byte* end,
                            const std::byte* next_panel, int bytes, int advances, bool into_l1)
      : next_(start),
        end_(reinterpret_cast<uintptr_t>(end)),
        next_panel_(next_panel),
        lines_(ceil_div(bytes, advances * cache_line)),
        stride_(ceil_div(bytes, advances * lines_)),
        into_l1_(into_l1) {}

  /// The first `Unrolled` lines, if there are as many, take no branch each.
  template <int Unrolled = 0>
  TURNOUT_INLINE void advance() {
    if (const auto address = reinterpret_cast<uintptr_t>(next_); address >= end_) [[unlikely]] {
      next_ = next_panel_ + (address - end_);
      end_ = UINTPTR_MAX;
    }
    into_l1_ ? fetch<Unrolled, 3>() : fetch<Unrolled, 2>();
  }

 private:
  template <int Unrolled, int Locality>
  TURNOUT_INLINE void fetch() {
    int left = lines_;
    if (Unrolled > 0 && left >= Unrolled) [[likely]] {
      TURNOUT_UNROLL
      for (int i = 0; i < Unrolled; ++i) __builtin_prefetch(next_ + i * cache_line, 0, Locality);
      next_ += Unrolled * stride_;
      left -= Unrolled;
    }
    for (; left != 0; --left, next_ += stride_) __builtin_prefetch(next_, 0, Locality);
  }

  const std::byte* next_;
  uintptr_t end_;
  const std::byte* next_panel_;
  int lines_;
  int64_t stride_;  ///< At most a line.
  bool into_l1_;
};

/// Prefetches a tile's `upcoming` memory in `advances` equal shares. They must be small: on a Xeon,
/// a share for each group was 4% faster than one for each chunk.
class UpcomingFetcher {
 public:
  TURNOUT_INLINE UpcomingFetcher(const Tile& tile, int advances)
      : left_(tile.upcoming),
        targets_end_(left_.targets + tile.row_count),
        target_share_(ceil_div(tile.row_count, advances)),
        line_share_(ceil_div(static_cast<int>(left_.row_lines), advances)) {}

  TURNOUT_INLINE void advance() {
    if (left_.targets == targets_end_ && left_.row_lines == 0) return;
    for (int i = 0; i < target_share_ && left_.targets != targets_end_; ++i) {
      const std::byte* target = *left_.targets++ + left_.target_offset;
      for (int at = 0; at < left_.target_bytes; at += cache_line) {
        __builtin_prefetch(target + at, 1);
      }
    }
    for (int i = 0; i < line_share_ && left_.row_lines != 0; ++i, --left_.row_lines) {
      __builtin_prefetch(left_.rows, 0, 2);
      left_.rows += cache_line;
    }
  }

 private:
  Upcoming left_;
  std::byte* const* targets_end_;
  int target_share_;
  int line_share_;
};

struct Chunk {
  int64_t first_input;
  int64_t first_group;
  int inputs;
  int group_inputs;
  const std::byte* codes;  ///< Of the first group.
  int group_bytes;
  const std::byte* zeros;  ///< Of the first group, or null.
  int zero_stride;
  const float* scales;  ///< [group, 64]
  int stored_bytes;     ///< The chunk's size in the panel.

  int64_t prefetch;  ///< Where in the panel its prefetches start.

  TURNOUT_INLINE int inputs_of(int group) const {
    return std::min(group_inputs, inputs - group * group_inputs);
  }
  TURNOUT_INLINE bool has(int group) const { return group * group_inputs < inputs; }
  TURNOUT_INLINE const std::byte* zeros_of(int group, int64_t channel) const {
    return zeros == nullptr ? nullptr : zeros + group * zero_stride + channel;
  }
};

/// The floats that `chunk_at` needs for the scales of `inputs` inputs.
constexpr int scales_in(int inputs) { return inputs / smallest_group * panel_channels; }

/// Decodes the scales of up to `most_inputs` inputs into `scales`, and returns where their codes
/// and zero points are.
TURNOUT_INLINE Chunk chunk_at(const Tile& tile, int64_t first_input, int most_inputs, float* scales,
                              float unit) {
  const Layout& weight = tile.gemm->weight;
  Chunk chunk{};
  chunk.first_input = first_input;
  chunk.first_group = first_input >> __builtin_ctz(static_cast<unsigned>(weight.group_inputs));
  chunk.inputs = static_cast<int>(std::min<int64_t>(most_inputs, weight.inputs - first_input));
  chunk.group_inputs = weight.group_inputs;
  const std::byte* start = tile.panel + weight.group_offset(chunk.first_group);
  chunk.codes = start + weight.group_header_bytes;
  chunk.group_bytes = weight.group_bytes;
  if (weight.has_row_zeros) chunk.zeros = tile.panel + Layout::row_zeros_offset;
  if (weight.has_group_zeros) {
    chunk.zeros = start + weight.scale_bytes;
    chunk.zero_stride = weight.group_bytes;
  }
  chunk.scales = scales;
  chunk.stored_bytes = chunk.inputs / step_inputs * weight.step_bytes;
  for (int group = 0; chunk.has(group); ++group) {
    decode_scales(scales + group * panel_channels, start + group * weight.group_bytes,
                  weight.group_scales, unit);
    chunk.stored_bytes += weight.group_header_bytes;
  }
  chunk.prefetch = (start - tile.panel) + prefetch_bytes;
  return chunk;
}

/// Decodes a chunk once for many rows, into `operands`, and points the chunk there.
template <WeightDecoder Decoder, int Parts>
void decode_chunk(std::byte* operands, Chunk& chunk) {
  constexpr int step_bytes = Plain<Parts>::step_bytes;
  const int group_bytes = chunk.group_inputs / step_inputs * step_bytes;
  for (int group = 0; chunk.has(group); ++group) {
    const int steps = chunk.inputs_of(group) / step_inputs;
    for (int first = 0; first < half_channels; first += lanes) {
      const Ints zeros[2] = {Decoder::zeros(chunk.zeros_of(group, first)),
                             Decoder::zeros(chunk.zeros_of(group, half_channels + first))};
      const std::byte* step =
          chunk.codes + group * chunk.group_bytes + first * Decoder::channel_bytes;
      std::byte* target = operands + group * group_bytes + first * 4;
      for (int i = 0; i < steps; ++i, step += Decoder::step_bytes, target += step_bytes) {
        Ints values[2 * Parts];  // All are decoded first, as the stores could alias the codes.
        TURNOUT_UNROLL
        for (int v = 0; v < 2 * Parts; ++v) {
          values[v] = Decoder::get(step, v % 2, 0, v / 2, zeros[v % 2]);
        }
        TURNOUT_UNROLL
        for (int v = 0; v < 2 * Parts; ++v) store(target + v * half_channels * 4, values[v]);
      }
    }
  }
  chunk.codes = operands;
  chunk.group_bytes = group_bytes;
}

}  // namespace
}  // namespace turnout::cpu
