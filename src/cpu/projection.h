// One weight, ready to multiply blocks of rows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/scheduler.h"

namespace turnout::cpu {

/// What to prefetch of the tile that a thread does next.
struct NextTile {
  const std::byte* panel = nullptr;
  StridedTile strided = {};         ///< In place of the panel.
  const std::byte* rows = nullptr;  ///< Only if they are contiguous, and not this tile's.
  int64_t row_bytes = 0;            ///< Of all those rows together.
};

class Projection {
 public:
  Projection(const InstructionSet& set, const PackedWeight& weight, DType x_type)
      : kernels(*set.kernels),
        gemm(gemm_of(weight, x_type, set.has_bfloat16)),
        outputs(weight.spec.out_features),
        weight_(weight) {}

  bool has_wide_tiles() const {
    return weight_.in_place.present && matrix_of(weight_, gemm.weight, 0).is_transposed();
  }

  /// The weights that `claim` starts with.
  NextTile start_of(TileRange claim) const {
    if (claim.block == nullptr) return {};
    if (!weight_.in_place.present) return {.panel = panel_at(claim)};
    return {.strided = strided_at(claim.first_tile(has_wide_tiles()))};
  }

  /// `rows` has a pointer for each row of the block.
  void run(TileRange range, const std::byte* const* rows, const Epilogue& epilogue,
           const NextTile& next) const {
    const int64_t first = range.panel * gemm.weight.panel_outputs();
    const int size = epilogue.stride == 1 ? element_bytes(epilogue.dtype) : 0;
    const Tile tile{
        .gemm = &gemm,
        .rows = rows,
        .row_count = range.block->rows,
        .prefetches_into_l1 = prefetches_into_l1_,
        .upcoming = {epilogue.targets, (first - epilogue.first_target) * size,
                     outputs_from(first) * size, next.rows, next.row_bytes / cache_line}};
    weight_.in_place.present ? run_strided(range, tile, epilogue, next.strided)
                             : run_packed(range, tile, epilogue, next.panel);
  }

  /// For `thread_count`. A core takes a few nanoseconds for each input of a panel, and then some
  /// more for each row.
  double work(int64_t rows) const {
    return static_cast<double>(rows + 6) * static_cast<double>(gemm.weight.inputs) *
           static_cast<double>(gemm.weight.panels) / 2;
  }

  const Kernels& kernels;
  Gemm gemm;
  int64_t outputs;

 private:
  /// Of the panel that starts at output `first`.
  int outputs_from(int64_t first) const {
    return static_cast<int>(std::min<int64_t>(gemm.weight.panel_outputs(), outputs - first));
  }

  const std::byte* panel_at(TileRange range) const {
    const Layout& layout = gemm.weight;
    if (weight_.gate_data != nullptr) return strip_apart(weight_.data, 0, range);
    return static_cast<const std::byte*>(weight_.data) +
           (range.block->expert * layout.panels + range.panel) * layout.panel_bytes;
  }

  /// Of up or gate, where each is packed as an ungated weight, which has an even number of strips.
  const std::byte* strip_apart(const void* data, int half, TileRange range) const {
    const int64_t index =
        range.block->expert * round_up<int64_t>(gemm.weight.panels, 2) + range.panel;
    return static_cast<const std::byte*>(data) + index * gemm.weight.strip_bytes[half];
  }

  StridedTile strided_at(TileRange range) const {
    return {matrix_of(weight_, gemm.weight, range.block->expert), range.panel,
            static_cast<int>(range.panels), range.block->rows};
  }

  // If these two were inlined, the caller's stack frame would hold the accumulators of both.
  __attribute__((noinline)) void run_packed(TileRange range, Tile tile, const Epilogue& epilogue,
                                            const std::byte* next_panel) const {
    alignas(cache_line) float accumulators[largest_block_rows * panel_channels];
    tile.accumulators = accumulators;
    tile.panel = panel_at(range);
    tile.second_strip = weight_.gate_data != nullptr ? strip_apart(weight_.gate_data, 1, range)
                                                     : tile.panel + gemm.weight.strip_bytes[0];
    tile.next_panel = next_panel != nullptr ? next_panel : tile.panel;
    kernels.multiply(tile);
    const int64_t first = range.panel * gemm.weight.panel_outputs();
    kernels.run_epilogue(tile, epilogue, first, outputs_from(first));
  }

  __attribute__((noinline)) void run_strided(TileRange range, Tile tile, Epilogue epilogue,
                                             const StridedTile& next) const {
    alignas(cache_line) float accumulators[largest_strided_rows * panel_channels];
    tile.accumulators = accumulators;
    const StridedTile strided = strided_at(range);
    kernels.multiply_strided(tile, strided, next);
    for (int64_t panel = range.panel; panel < range.panel + range.panels; ++panel) {
      const int64_t first = panel * gemm.weight.panel_outputs();
      kernels.run_epilogue(tile, epilogue, first, outputs_from(first));
      tile.accumulators += strided.accumulator_stride();
      epilogue.first_target -= epilogue.panel_gap;
    }
  }

  const PackedWeight& weight_;
  bool prefetches_into_l1_ = prefers_l1_prefetch();
};

}  // namespace turnout::cpu
