// One weight, ready to multiply blocks of rows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/schedule.h"

namespace turnout::cpu {

struct Projection {
  Projection(const InstructionSet& set, const PackedWeight& weight, DType x_type)
      : kernels(*set.kernels),
        product(product_of(weight, x_type, set.has_bfloat16)),
        data(static_cast<const std::byte*>(weight.data)),
        outputs(weight.spec.out_features) {}

  /// Multiplies `rows`, one pointer for each row of the claim's block, by the claimed panels.
  /// Panel `base_panel` counts as the first: its outputs go to the start of each target.
  void run(const Claim& claim, const std::byte* const* rows, const Epilogue& epilogue,
           int64_t base_panel = 0) const {
    alignas(cache_line) float sums[largest_block_rows * panel_channels];
    const Layout& layout = product.weight;
    const std::byte* expert = data + claim.block->expert * layout.expert_bytes();
    const int64_t width = layout.panel_outputs();
    for (int64_t i = claim.first_panel; i < claim.end_panel; ++i) {
      const int64_t panel = base_panel + i;
      const Tile tile{&product, expert + panel * layout.panel_bytes, rows, claim.block->rows, sums};
      kernels.multiply(tile);
      kernels.finish(tile, epilogue, i * width,
                     static_cast<int>(std::min(width, outputs - panel * width)));
    }
  }

  /// For `thread_count`. A core takes a few nanoseconds for each input of a panel, and then some
  /// more for each row.
  double work(int64_t rows) const {
    return static_cast<double>(rows + 6) * static_cast<double>(product.weight.inputs) *
           static_cast<double>(product.weight.panels) / 2;
  }

  const Kernels& kernels;
  Product product;
  const std::byte* data;
  int64_t outputs;
};

}  // namespace turnout::cpu
