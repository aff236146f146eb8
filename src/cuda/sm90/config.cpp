// The thresholds come from benchmarks/gpu/sweep.py on an H100.
#include "cuda/sm90/config.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "cuda/common/runtime.h"
#include "turnout/error.h"

namespace turnout::cuda {
namespace {

constexpr int streaming_schedule = 1;
constexpr int wide_schedule = 2;
constexpr int unswapped_schedule = 3;
constexpr int max_stages = 32;
/// An expert this small stays in L2 while its row tiles take their turns.
constexpr int64_t cached_expert_bytes = int64_t{12} << 20;
/// Two small blocks share an SM if they come from consecutive kernels, so that the second loads
/// weights early. It takes just over half, or two of its own would land where there is room first.
constexpr int later_block_bytes = sm_shared_bytes / 2 + 1024 - reserved_shared_bytes;
constexpr int earlier_block_bytes = sm_shared_bytes / 2 - 1024 - reserved_shared_bytes;

int pick(int forced, int chosen) { return forced > 0 ? forced : chosen; }

double mean_rows(const GemmShape& shape) {
  return static_cast<double>(shape.rows) / static_cast<double>(shape.experts);
}

/// What the busier experts get under even routing.
double busy_rows(const GemmShape& shape) {
  const double mean = mean_rows(shape);
  return std::min(mean + 3 * std::sqrt(mean), static_cast<double>(shape.tokens));
}

double expected_row_tiles(const GemmShape& shape, int width) {
  const auto experts = static_cast<double>(shape.experts);
  if (shape.experts == 1) return std::ceil(mean_rows(shape) / width);
  const auto tokens = static_cast<double>(shape.tokens);
  const double hit = experts * (1 - std::pow(1 - std::min(mean_rows(shape) / tokens, 1.0), tokens));
  return busy_rows(shape) <= width ? hit : static_cast<double>(shape.rows) / width + hit / 2;
}

int channel_tiles(const GemmShape& shape, const GemmKernel& kernel, int warpgroups) {
  return ceil_div(shape.layout.panels, warpgroups * kernel.panels);
}

SharedLayout lay_out_shared(const GemmShape& shape, const GemmKernel& kernel, int warpgroups,
                            int width, int stages) {
  const int columns = std::max(width, kernel.min_width);
  SharedLayout shared;
  shared.stages = stages;
  shared.slab_stride = columns * tile::slab_bytes;
  shared.panel_stride = round_up(shape.layout.block.bytes, 128);
  const auto append = [&](int count, int item_bytes) {
    const SharedArray array = {shared.bytes, item_bytes};
    shared.bytes += count * item_bytes;
    return array;
  };
  shared.tokens = append(stages, shape.kernels.slabs * shared.slab_stride);
  shared.weights = append(stages, warpgroups * kernel.panels * shared.panel_stride);
  shared.epilogue = append(warpgroups, kernel.epilogue_bytes);
  shared.block_scales = append(stages, shape.kernels.has_block_scales ? columns * 4 + 16 : 0);
  shared.queue = append(queued_tiles, queued_tile_bytes + tile::ring_bytes_per_stage).offset;
  shared.inbox = append(queued_tiles, inbox_slot_bytes).offset;
  shared.barriers = append(stages, tile::ring_bytes_per_stage).offset;
  return shared;
}

int stages_that_fit(const GemmShape& shape, const GemmKernel& kernel, int warpgroups, int width,
                    int budget) {
  const int fixed = lay_out_shared(shape, kernel, warpgroups, width, 0).bytes;
  const int each = lay_out_shared(shape, kernel, warpgroups, width, 1).bytes - fixed;
  return (budget - fixed) / each;
}

bool wide_fills_gpu(const GemmShape& shape, int width) {
  const GemmKernel& wide = shape.kernels.wide;
  return expected_row_tiles(shape, width) * channel_tiles(shape, wide, wide.max_warpgroups) >=
         0.7 * shape.sm_count;
}

bool has_many_rounds(const GemmShape& shape, int width) {
  return expected_row_tiles(shape, width) * shape.layout.panels > 8.0 * shape.sm_count;
}

/// Over many rounds, two blocks of two hide each other's epilogues, until tokens are so many that
/// sharing their loads among four is worth more. Over few, it is the number that gives the busiest
/// SM the least to do, given that a lone warpgroup cannot keep its SM busy.
int streaming_warpgroups(const GemmShape& shape, int width) {
  if (has_many_rounds(shape, width)) return busy_rows(shape) <= 24 ? 2 : 4;
  const GemmKernel& kernel = shape.kernels.streaming;
  const auto cost = [&](int warpgroups) {
    const double tiles =
        expected_row_tiles(shape, width) * channel_tiles(shape, kernel, warpgroups);
    return std::ceil(tiles / shape.sm_count - 1e-6) * (warpgroups + 0.75);
  };
  int best = kernel.max_warpgroups;
  for (int warpgroups = best - 1; warpgroups > 0; --warpgroups) {
    if (cost(warpgroups) < cost(best)) best = warpgroups;
  }
  return best;
}

int round_width(double rows) {
  return rows <= 8 ? 8 : round_up(static_cast<int>(std::ceil(std::min(rows, 1024.0))), 16);
}

int choose_width(const GemmShape& shape, const GemmTuning& forced) {
  const GemmKernel& wide = shape.kernels.wide;
  const int narrow = shape.kernels.streaming.max_width;
  // Spare width costs only stages, and saves a favoured expert from loading its weights again.
  const double roomy = std::min(2 * busy_rows(shape), static_cast<double>(shape.tokens));
  int width = std::min(round_width(forced.width > 0 ? forced.width : roomy), wide.max_width);
  while (stages_that_fit(shape, wide, wide.max_warpgroups, width, block_shared_bytes) < 3)
    width -= 16;
  const bool streams = busy_rows(shape) <= narrow || !wide_fills_gpu(shape, width);
  const bool stays_narrow =
      forced.schedule == 0 ? forced.width == 0 && streams : forced.schedule == streaming_schedule;
  return stays_narrow ? std::min(width, narrow) : width;
}

/// Sharing loads saves power, which pays for the coarser tiles only where an expert has many.
bool gains_from_pairs(const GemmShape& shape, int width) {
  if (!shape.kernels.wide.may_pair || width <= shape.kernels.streaming.max_width) return false;
  return tuning().pairs == 0 ? mean_rows(shape) >= 1536 : tuning().pairs == 2;
}

/// How many tiles the busiest SM gets of a product with one expert.
int64_t dense_rounds(const GemmShape& shape, int width, int tile_blocks) {
  const GemmKernel& wide = shape.kernels.wide;
  const int64_t tiles = ceil_div<int64_t>(shape.rows, int64_t{width} * tile_blocks) *
                        channel_tiles(shape, wide, wide.max_warpgroups);
  return ceil_div<int64_t>(tiles, std::max(shape.sm_count / tile_blocks, 1));
}

/// One expert's tiles are known in advance, so they can narrow until the last round is full.
bool has_width_to_spare(const Product& product, const TileTable& table) {
  const auto& [shape, forced] = product;
  const int narrower = table.width - 16;
  const int tile_blocks = table.paired ? 2 : 1;
  return shape.experts == 1 && forced.width == 0 && narrower > shape.kernels.streaming.max_width &&
         dense_rounds(shape, narrower, tile_blocks) ==
             dense_rounds(shape, table.width, tile_blocks);
}

}  // namespace

void choose_tiles(TileTable& table, std::initializer_list<Product> products) {
  table.width = std::numeric_limits<int32_t>::max();
  table.paired = false;
  for (const auto& [shape, forced] : products)
    table.width = std::min(table.width, choose_width(shape, forced));
  const bool unswapped = std::ranges::any_of(
      products, [&](const Product& product) { return runs_unswapped(product, table); });
  table.paired = std::ranges::all_of(products, [&](const Product& product) {
    return gains_from_pairs(product.shape, table.width);
  });
  const auto can_narrow = [&](const Product& product) {
    return has_width_to_spare(product, table);
  };
  while (!unswapped && std::ranges::all_of(products, can_narrow)) table.width -= 16;
  table.unit = unswapped ? table.width / 2 : std::min(table.width, 16);
  if (table.paired) {
    table.width *= 2;
    table.unit *= 2;
  }
}

bool gains_from_packed_rows(const GemmShape& shape) {
  // A gather costs up to a tenth of the product's time; a copy, that of 1,000 packed rows.
  return tuning().input == 0 ? shape.layout.panels * panel_rows >= 12288 && mean_rows(shape) >= 256
                             : tuning().input == 2;
}

bool runs_unswapped(const Product& product, const TileTable& table) {
  const auto& [shape, forced] = product;
  const GemmKernel& kernel = shape.kernels.unswapped;
  if (kernel.entry == nullptr || !shape.has_plain_epilogue ||
      table.block_width() != kernel.max_width)
    return false;
  // Its tiles cost as if they had 64 or 128 rows.
  return forced.schedule == 0 ? mean_rows(shape) >= 96 : forced.schedule == unswapped_schedule;
}

GemmConfig choose_config(const GemmShape& shape, const TileTable& table, bool starts_early,
                         const GemmTuning& forced) {
  const int width = table.block_width();
  const int tile_blocks = table.paired ? 2 : 1;
  const bool is_wide =
      width > shape.kernels.streaming.max_width || forced.schedule == wide_schedule;
  const bool is_unswapped = runs_unswapped({shape, forced}, table);
  const GemmKernel& kernel = is_unswapped
                                 ? shape.kernels.unswapped
                                 : (is_wide ? shape.kernels.wide : shape.kernels.streaming);
  // The wide kernel's registers are shared out for exactly its own number of warpgroups.
  const int warpgroups =
      is_wide ? kernel.max_warpgroups : pick(forced.warpgroups, streaming_warpgroups(shape, width));
  const int blocks_per_sm =
      is_wide
          ? 1
          : pick(forced.blocks_per_sm, warpgroups <= 2 && has_many_rounds(shape, width) ? 2 : 1);
  const bool shares_sm = !is_wide && blocks_per_sm == 1 && warpgroups <= 2;
  const int budget = shares_sm ? (starts_early ? later_block_bytes : earlier_block_bytes)
                               : sm_shared_bytes / blocks_per_sm - reserved_shared_bytes;
  const int most_stages = std::min(stages_that_fit(shape, kernel, warpgroups, width, budget),
                                   table.paired ? queued_tiles - 2 : max_stages);
  const int stages = pick(forced.stages, most_stages);
  if (warpgroups > kernel.max_warpgroups || stages < 2 || stages > most_stages) {
    throw ValueError("a GEMM of " + std::to_string(warpgroups) + " warpgroups and " +
                     std::to_string(stages) + " stages does not fit an SM; use at most " +
                     std::to_string(kernel.max_warpgroups) + " warpgroups, and 2 to " +
                     std::to_string(most_stages) + " stages");
  }
  const int across = channel_tiles(shape, kernel, warpgroups);
  const int64_t row_tiles = most_row_tiles(shape.rows, shape.experts, table.width);
  SharedLayout shared = lay_out_shared(shape, kernel, warpgroups, width, stages);
  if (shares_sm) shared.bytes = budget;
  const int64_t most_blocks = int64_t{shape.sm_count} * blocks_per_sm / tile_blocks;
  const bool one_tile_each = busy_rows(shape) <= table.width;
  return {
      .kernel = kernel,
      .warpgroups = warpgroups,
      .most_row_tiles = static_cast<int>(row_tiles),
      .channel_tiles = across,
      .band = pick(forced.band, one_tile_each || shape.layout.expert_bytes <= cached_expert_bytes
                                    ? 1
                                    : 8 / tile_blocks),
      .blocks = static_cast<int>(std::min(row_tiles * across, most_blocks)) * tile_blocks,
      .box_rows = is_wide && width % 32 == 0 ? 32 : (width == 8 || busy_rows(shape) <= 16 ? 8 : 16),
      .is_unswapped = is_unswapped,
      .claims_tiles = row_tiles * across > (is_wide ? 1 : 2) * most_blocks,
      .weights_read_once = one_tile_each,
      .shared = shared};
}

}  // namespace turnout::cuda
