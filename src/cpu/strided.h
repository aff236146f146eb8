// Float weights that are read where they lie.
//
// Memory streams well only in long contiguous runs. So a kernel divides a tile into stripes, and
// prefetches the next while it multiplies one. Where inputs are contiguous, a stripe is a few whole
// rows. Where outputs are, it is a few inputs of many panels.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/portable.h"
#include "cpu/layout.h"

namespace turnout::cpu {

/// Memory to prefetch: runs of equal length. Runs of a gate and of its up projection may
/// alternate, with a different jump after each.
struct Stripe {
  const std::byte* start = nullptr;
  int64_t first_jump = 0;  ///< From the start of an even run to that of the next.
  int64_t second_jump = 0;
  int run_lines = 0;
  int runs = 0;
};

/// Prefetches a stripe from front to back, in equal shares.
class StripeFetcher {
 public:
  void start(const Stripe& stripe, int advances) {
    stripe_ = stripe;
    line_ = 0;
    owed_ = 0;
    pace_ = int64_t{stripe.runs} * stripe.run_lines * unit / advances + 1;
  }

  __attribute__((always_inline)) void advance(int shares = 1) {
    for (owed_ += pace_ * shares; owed_ >= unit && stripe_.runs != 0;) {
      const int64_t lines = std::min(owed_ / unit, stripe_.run_lines - line_);
      const std::byte* next = stripe_.start + line_ * cache_line;
      for (int i = 0; i < lines; ++i) __builtin_prefetch(next + i * cache_line, 0, 2);
      owed_ -= lines * unit;
      line_ += lines;
      if (line_ < stripe_.run_lines) return;
      line_ = 0;
      stripe_.start += stripe_.first_jump;
      std::swap(stripe_.first_jump, stripe_.second_jump);
      --stripe_.runs;
    }
  }

 private:
  static constexpr int64_t unit = 256;  ///< `owed_` and `pace_` count 256ths of a cache line.

  Stripe stripe_;
  int64_t line_ = 0;
  int64_t owed_ = 0;
  int64_t pace_ = 0;
};

/// The outputs of one half of a panel.
struct HalfPanel {
  const std::byte* data;
  int outputs;  ///< May be none, in the last panel.
};

/// One expert. Strides are in bytes.
struct StridedMatrix {
  const std::byte* up = nullptr;
  const std::byte* gate = nullptr;  ///< Optional.
  int64_t output_stride = 0;
  int64_t input_stride = 0;
  int64_t outputs = 0;
  int64_t inputs = 0;
  int value_bytes = 0;

  bool has_contiguous_inputs() const { return input_stride == value_bytes; }
  /// Whether each gate value is followed by its up value.
  bool alternates() const {
    return gate != nullptr && gate + value_bytes == up && output_stride == 2 * value_bytes;
  }
  /// Whether it is read across its outputs, and not along its inputs.
  bool is_transposed() const {
    return !has_contiguous_inputs() && (output_stride == value_bytes || alternates());
  }
  int panel_outputs() const { return gate != nullptr ? half_channels : panel_channels; }

  HalfPanel half_of(int64_t panel, int half) const {
    const int64_t first = panel * panel_outputs() + (gate != nullptr ? 0 : half * half_channels);
    return {(gate != nullptr && half == 1 ? gate : up) + first * output_stride,
            static_cast<int>(std::clamp<int64_t>(outputs - first, 0, half_channels))};
  }

  /// `count` whole rows, or nothing to prefetch if their inputs are not contiguous.
  Stripe rows(const std::byte* first, int count) const {
    if (!has_contiguous_inputs()) return {};
    return {first, output_stride, output_stride,
            lines_of(first, output_stride, inputs * value_bytes), count};
  }

  /// `width` inputs of some panels.
  Stripe stripe(int64_t first_panel, int64_t panels, int64_t first_input, int64_t width) const {
    const bool by_rows = has_contiguous_inputs();
    if (!by_rows && !is_transposed()) return {};
    const int64_t first_output = first_panel * panel_outputs();
    const int64_t height = std::min(panels * panel_outputs(), outputs - first_output);
    width = std::min(width, inputs - first_input);
    const bool has_two = gate != nullptr && !alternates();
    const std::byte* base = gate != nullptr ? gate : up;
    const std::byte* start = base + first_output * output_stride + first_input * input_stride;
    const int64_t stride = by_rows ? output_stride : input_stride;
    return {.start = start,
            .first_jump = has_two ? up - gate : stride,
            .second_jump = has_two ? stride - (up - gate) : stride,
            .run_lines =
                lines_of(start, stride, by_rows ? width * value_bytes : height * output_stride),
            .runs = static_cast<int>(by_rows ? height : width) * (has_two ? 2 : 1)};
  }

  static int lines_of(const std::byte* start, int64_t stride, int64_t run_bytes) {
    const bool is_aligned = (reinterpret_cast<intptr_t>(start) | stride) % cache_line == 0;
    return static_cast<int>(ceil_div<int64_t>(run_bytes, cache_line)) + (is_aligned ? 0 : 1);
  }
};

inline StridedMatrix matrix_of(const PackedWeight& weight, const Layout& layout, int64_t expert) {
  const InPlace& place = weight.in_place;
  const int size = layout.code_bits / 8;
  const int64_t offset = expert * place.expert_stride * size;
  return {.up = static_cast<const std::byte*>(weight.data) + offset,
          .gate = weight.gated ? static_cast<const std::byte*>(place.gate) + offset : nullptr,
          .output_stride = place.output_stride * size,
          .input_stride = place.input_stride * size,
          .outputs = weight.spec.out_features,
          .inputs = weight.spec.in_features,
          .value_bytes = size};
}

/// The weights of a Tile that has no packed panel. It has several panels only if it is transposed.
struct StridedTile {
  StridedMatrix matrix = {};
  int64_t first_panel = 0;
  int panels = 0;  ///< 0 for no tile.
  int rows = 0;

  /// From one panel's accumulators to the next one's.
  int64_t accumulator_stride() const { return int64_t{padded_rows(rows)} * panel_channels; }
  /// AMX writes whole tiles of up to 16 rows.
  static constexpr int padded_rows(int rows) { return round_up(rows, 16); }
};

}  // namespace turnout::cpu
