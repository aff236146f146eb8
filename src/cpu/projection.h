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

  /// Multiplies `rows`, one pointer for each row of the block, by one panel.
  void run(const Block& block, int64_t panel, const std::byte* const* rows,
           const Epilogue& epilogue) const {
    alignas(cache_line) float sums[largest_block_rows * panel_channels];
    const Layout& layout = product.weight;
    const std::byte* weights = data + (block.expert * layout.panels + panel) * layout.panel_bytes;
    const Tile tile{&product, weights, rows, block.rows, sums, prefetches_into_l1};
    const int64_t width = layout.panel_outputs();
    kernels.multiply(tile);
    kernels.finish(tile, epilogue, panel * width,
                   static_cast<int>(std::min(width, outputs - panel * width)));
  }

  void run(const Claim& claim, const std::byte* const* rows, const Epilogue& epilogue) const {
    for (int64_t panel = claim.first_panel; panel < claim.end_panel; ++panel) {
      run(*claim.block, panel, rows, epilogue);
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
  bool prefetches_into_l1 = prefers_l1_prefetch();
};

}  // namespace turnout::cpu
