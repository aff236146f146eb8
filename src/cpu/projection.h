// One weight, ready to multiply blocks of rows.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/schedule.h"

namespace turnout::cpu {

/// What to prefetch of the tile that a thread does next.
struct NextTile {
  const std::byte* panel = nullptr;
  const std::byte* rows = nullptr;  ///< Only if they lie together, and are not this tile's.
  int64_t row_bytes = 0;            ///< Of them all.
};

struct Projection {
  Projection(const InstructionSet& set, const PackedWeight& weight, DType x_type)
      : kernels(*set.kernels),
        product(product_of(weight, x_type, set.has_bfloat16)),
        data(static_cast<const std::byte*>(weight.data)),
        outputs(weight.spec.out_features) {}

  /// `rows` has a pointer for each row of the block.
  void run(Place place, const std::byte* const* rows, const Epilogue& epilogue,
           const NextTile& next) const {
    const int64_t first = place.panel * product.weight.panel_outputs();
    const auto count =
        static_cast<int>(std::min<int64_t>(product.weight.panel_outputs(), outputs - first));
    const int size = epilogue.stride == 1 ? element_bytes(epilogue.dtype) : 0;
    alignas(cache_line) float sums[largest_block_rows * panel_channels];
    const Tile tile{.product = &product,
                    .panel = panel_at(place),
                    .next_panel = next.panel != nullptr ? next.panel : panel_at(place),
                    .rows = rows,
                    .row_count = place.block->rows,
                    .sums = sums,
                    .prefetches_into_l1 = prefetches_into_l1,
                    .upcoming = {epilogue.targets, (first - epilogue.first_target) * size,
                                 count * size, next.rows, next.row_bytes / cache_line}};
    kernels.multiply(tile);
    kernels.finish(tile, epilogue, first, count);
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
