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

  /// `rows` has a pointer for each row of the block.
  void run(Place place, Place next, const std::byte* const* rows, const Epilogue& epilogue) const {
    alignas(cache_line) float sums[largest_block_rows * panel_channels];
    const Tile tile{.product = &product,
                    .panel = panel_at(place),
                    .next_panel = panel_at(next.block != nullptr ? next : place),
                    .rows = rows,
                    .row_count = place.block->rows,
                    .sums = sums,
                    .prefetches_into_l1 = prefetches_into_l1};
    const int64_t width = product.weight.panel_outputs();
    const int64_t first = place.panel * width;
    kernels.multiply(tile);
    kernels.finish(tile, epilogue, first, static_cast<int>(std::min(width, outputs - first)));
  }

  const std::byte* panel_at(Place place) const {
    const Layout& layout = product.weight;
    return data + (place.block->expert * layout.panels + place.panel) * layout.panel_bytes;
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
