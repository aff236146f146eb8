// The thresholds come from benchmarks/gpu/sweep.py on an H100.
#include "cuda/sm90/config.h"

#include <algorithm>
#include <initializer_list>
#include <limits>

#include "core/formats.h"
#include "cuda/common/runtime.h"
#include "cuda/gemm/rules.h"

namespace turnout::cuda::sm90 {
namespace {

constexpr int sm_shared_bytes = 228 * 1024;
constexpr int cta_shared_bytes = sm_shared_bytes - reserved_shared_bytes;
constexpr int max_stages = 32;
/// An expert this small stays in L2 while its row tiles take their turns.
constexpr int64_t cached_expert_bytes = int64_t{12} << 20;
/// Two small CTAs of consecutive kernels share an SM, so that the later one prefetches its weights
/// under PDL. The later one asks for just over half of the shared memory. With less, two of its own
/// CTAs would land on the first SM that has room.
constexpr int later_cta_bytes = sm_shared_bytes / 2 + 1024 - reserved_shared_bytes;
constexpr int earlier_cta_bytes = sm_shared_bytes / 2 - 1024 - reserved_shared_bytes;

struct GemmProblem : GemmShape {
  explicit GemmProblem(const GemmShape& shape) : GemmShape(shape) {}

  GemmKernels kernels = splits_inputs
                            ? choose_router_kernels<Instances>(operand)
                            : choose_kernels<Instances>(weight.spec.format, layout, operand);
};

int channel_tiles(const GemmProblem& shape, const GemmKernel& kernel, int warpgroups) {
  return ceil_div(shape.layout.panels, warpgroups * kernel.panels);
}

SharedLayout lay_out_shared(const GemmProblem& shape, const GemmKernel& kernel, int warpgroups,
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
  shared.epilogue = append(warpgroups, kernel.epilogue_bytes + shape.row_offset_bytes(width));
  shared.block_scales = append(stages, shape.kernels.has_block_scales ? columns * 4 + 16 : 0);
  shared.queue = append(queued_tiles, queued_tile_bytes + stage_barrier_bytes).offset;
  shared.inbox = append(queued_tiles, inbox_slot_bytes).offset;
  shared.barriers = append(stages, stage_barrier_bytes).offset;
  return shared;
}

int stages_that_fit(const GemmProblem& shape, const GemmKernel& kernel, int warpgroups, int width,
                    int budget) {
  const int fixed = lay_out_shared(shape, kernel, warpgroups, width, 0).bytes;
  const int each = lay_out_shared(shape, kernel, warpgroups, width, 1).bytes - fixed;
  return (budget - fixed) / each;
}

/// Whether its epilogue can write FP8 codes, given tiles of a scale's channels.
bool can_quantize(const GemmProblem& shape) {
  return shape.kernels.has_block_scales && shape.weight.gated && shape.has_plain_epilogue;
}

/// Over many waves, two CTAs of two warpgroups hide each other's epilogues, until tokens are so
/// many that sharing their loads among four warpgroups is worth more. Only four can quantize.
int streaming_warpgroups(const GemmProblem& shape, int width) {
  if (has_many_waves(shape, width)) return busy_rows(shape) <= 24 && !can_quantize(shape) ? 2 : 4;
  return balanced_warpgroups(shape, width, shape.kernels.streaming.max_warpgroups);
}

int choose_width(const GemmProblem& shape) {
  const GemmTuning& forced = shape.forced;
  const GemmKernel& wide = shape.kernels.wide;
  const int narrow = shape.kernels.streaming.max_width;
  int width = std::min(roomy_width(shape), wide.max_width);
  while (stages_that_fit(shape, wide, wide.max_warpgroups, width, cta_shared_bytes) < 3)
    width -= 16;
  const bool streams =
      busy_rows(shape) <= narrow || !fills_gpu(shape, width, wide.max_warpgroups * wide.panels);
  const bool stays_narrow = forced.schedule == GemmSchedule::automatic
                                ? forced.width == 0 && streams
                                : forced.schedule == GemmSchedule::streaming;
  return stays_narrow ? std::min(width, narrow) : width;
}

/// Multicast saves power, which pays for the coarser tiles only where an expert has many.
bool gains_from_clusters(const GemmProblem& shape, int width) {
  if (!shape.kernels.wide.may_cluster || width <= shape.kernels.streaming.max_width) return false;
  return tuning().cluster == 0 ? mean_rows(shape) >= 1536 : tuning().cluster == 2;
}

/// How many tiles the busiest SM gets of a GEMM with one expert.
int64_t dense_waves(const GemmProblem& shape, int width, int cluster_size) {
  const GemmKernel& wide = shape.kernels.wide;
  const int64_t tiles = ceil_div<int64_t>(shape.rows, int64_t{width} * cluster_size) *
                        channel_tiles(shape, wide, wide.max_warpgroups);
  return ceil_div<int64_t>(tiles, std::max(shape.gpu.sm_count / cluster_size, 1));
}

/// A dense GEMM's tiles are known in advance, so they can narrow until the last wave is full.
bool has_width_to_spare(const GemmProblem& shape, const TileTable& table) {
  const int narrower = table.width - 16;
  const int cluster_size = table.clustered ? 2 : 1;
  return shape.experts == 1 && shape.forced.width == 0 &&
         narrower > shape.kernels.streaming.max_width &&
         dense_waves(shape, narrower, cluster_size) ==
             dense_waves(shape, table.width, cluster_size);
}

bool runs_unswapped(const GemmProblem& shape, const TileTable& table) {
  const GemmKernel& kernel = shape.kernels.unswapped;
  if (kernel.entry == nullptr || !shape.has_plain_epilogue || table.cta_width() != kernel.max_width)
    return false;
  // An unswapped tile costs as if it had 64 or 128 rows, so small experts would waste most of it.
  const GemmSchedule forced = shape.forced.schedule;
  return forced == GemmSchedule::automatic ? mean_rows(shape) >= 96
                                           : forced == GemmSchedule::unswapped;
}

/// Fills in how `table` cuts rows into tiles, for GEMMs that share it.
void choose_tiles(TileTable& table, std::initializer_list<GemmProblem> gemms) {
  table.width = std::numeric_limits<int32_t>::max();
  table.clustered = false;
  for (const GemmProblem& gemm : gemms) table.width = std::min(table.width, choose_width(gemm));
  const bool unswapped = std::ranges::any_of(
      gemms, [&](const GemmProblem& gemm) { return runs_unswapped(gemm, table); });
  table.clustered = std::ranges::all_of(
      gemms, [&](const GemmProblem& gemm) { return gains_from_clusters(gemm, table.width); });
  const auto can_narrow = [&](const GemmProblem& gemm) { return has_width_to_spare(gemm, table); };
  while (!unswapped && std::ranges::all_of(gemms, can_narrow)) table.width -= 16;
  table.unit = unswapped ? table.width / 2 : std::min(table.width, 16);
  if (table.clustered) {
    table.width *= 2;
    table.unit *= 2;
  }
}

/// Whether tokens had better be copied into packed rows first, than gathered by the GEMM.
bool gains_from_packed_rows(const GemmProblem& shape) {
  // Gathering slows the GEMM by up to a tenth. The copy costs as much as 1,000 output channels.
  return tuning().input == InputPath::automatic
             ? shape.layout.panels * panel_rows >= 12288 && mean_rows(shape) >= 256
             : tuning().input == InputPath::pack;
}

}  // namespace

void configure_linear(TileTable& table, const GemmShape& shape) {
  choose_tiles(table, {GemmProblem(shape)});
}

LayerConfig configure_layer(TileTable& table, const GemmShape& up_shape,
                            const GemmShape& down_shape) {
  const GemmProblem up(up_shape);
  const GemmProblem down(down_shape);
  choose_tiles(table, {up, down});
  const GemmConfig first = choose_config(up, table, false);
  const int tile_channels = first.tiles.warpgroups * first.kernel.panels * panel_rows / 2;
  return {
      .packs_input = gains_from_packed_rows(up),
      .up_quantizes =
          can_quantize(up) && down.kernels.has_block_scales && tile_channels == fp8_block_size,
      .hand_over = {.early_row_tiles = static_cast<int>(expected_row_tiles(up, table.width) / 2),
                    .writers = first.ctas * first.tiles.warpgroups * 4}};
}

GemmConfig choose_config(const GemmShape& gemm, const TileTable& table, bool starts_early) {
  const GemmProblem shape(gemm);
  const GemmTuning& forced = shape.forced;
  const int width = table.cta_width();
  const int cluster_size = table.clustered ? 2 : 1;
  const bool is_wide =
      width > shape.kernels.streaming.max_width || forced.schedule == GemmSchedule::wide;
  const bool is_unswapped = runs_unswapped(shape, table);
  const GemmKernel& kernel = is_unswapped
                                 ? shape.kernels.unswapped
                                 : (is_wide ? shape.kernels.wide : shape.kernels.streaming);
  // The wide kernel's registers are shared out for exactly its own number of warpgroups.
  const int warpgroups =
      is_wide ? kernel.max_warpgroups : pick(forced.warpgroups, streaming_warpgroups(shape, width));
  const int ctas_per_sm =
      is_wide ? 1
              : pick(forced.ctas_per_sm, warpgroups <= 2 && has_many_waves(shape, width) ? 2 : 1);
  const bool shares_sm = !is_wide && ctas_per_sm == 1 && warpgroups <= 2;
  const int budget = shares_sm ? (starts_early ? later_cta_bytes : earlier_cta_bytes)
                               : sm_shared_bytes / ctas_per_sm - reserved_shared_bytes;
  const int most_stages = std::min(stages_that_fit(shape, kernel, warpgroups, width, budget),
                                   table.clustered ? queued_tiles - 2 : max_stages);
  const int stages = pick(forced.stages, most_stages);
  check_fit(warpgroups, kernel.max_warpgroups, stages, most_stages);
  const int across = channel_tiles(shape, kernel, warpgroups);
  const int64_t row_tiles = most_row_tiles(shape, table.width);
  SharedLayout shared = lay_out_shared(shape, kernel, warpgroups, width, stages);
  if (shares_sm) shared.bytes = budget;
  const int64_t most_ctas = int64_t{shape.gpu.sm_count} * ctas_per_sm / cluster_size;
  const bool one_tile_each = busy_rows(shape) <= table.width;
  return {
      .schedule = is_unswapped ? GemmSchedule::unswapped
                               : (is_wide ? GemmSchedule::wide : GemmSchedule::streaming),
      .kernel = kernel,
      .tiles = {.warpgroups = warpgroups,
                .most_row_tiles = static_cast<int>(row_tiles),
                .channel_tiles = across,
                .swizzle_group =
                    pick(forced.swizzle_group,
                         one_tile_each || shape.layout.expert_bytes <= cached_expert_bytes
                             ? 1
                             : 8 / cluster_size),
                .claims_tiles = row_tiles * across > (is_wide ? 1 : 2) * most_ctas},
      .ctas = static_cast<int>(std::min(row_tiles * across, most_ctas)) * cluster_size,
      .box_rows = is_wide && width % 32 == 0 ? 32 : (width == 8 || busy_rows(shape) <= 16 ? 8 : 16),
      .weights_read_once = one_tile_each,
      .shared = shared};
}

}  // namespace turnout::cuda::sm90
