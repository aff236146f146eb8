// The thresholds come from sweeps on an H200 that imitates a smaller GPU.
#include "cuda/sm80/config.h"

#include <algorithm>

#include "cuda/formats/choose.h"
#include "cuda/gemm/rules.h"

namespace turnout::cuda::sm80 {
namespace {

struct GemmProblem : GemmShape {
  explicit GemmProblem(const GemmShape& shape) : GemmShape(shape) {}

  GemmKernels kernels =
      splits_inputs ? choose_router_kernels<Instances>(operand) : kernels_for(weight, operand);
};

SharedLayout lay_out_shared(const GemmProblem& shape, const GemmKernel& kernel, int warpgroups,
                            int width, int stages) {
  const int columns = round_up(width, kernel.min_width);
  SharedLayout shared = {.stages = stages};
  shared.weights = {columns * shape.kernels.slabs * tile::slab_bytes,
                    round_up(shape.layout.block.bytes, shape.layout.is_strided() ? 128 : 16)};
  shared.scales = {shared.weights.at(warpgroups * kernel.panels), columns * 4};
  shared.stage_bytes = round_up(shared.scales.at(shape.kernels.token_groups), 128);
  shared.epilogue = {stages * shared.stage_bytes,
                     kernel.epilogue_bytes + shape.row_offset_bytes(width)};
  shared.queue = shared.epilogue.at(warpgroups);
  shared.barriers = {shared.queue + queued_tiles * (queued_tile_bytes + stage_barrier_bytes), 8};
  shared.bytes = shared.barriers.at(stages);
  return shared;
}

int stages_that_fit(const GemmProblem& shape, const GemmKernel& kernel, int warpgroups, int width) {
  const SharedLayout empty = lay_out_shared(shape, kernel, warpgroups, width, 0);
  const int each = empty.stage_bytes + empty.barriers.item_bytes;
  return std::min((shape.gpu.cta_shared_bytes() - empty.bytes) / each, max_stages);
}

int choose_width(const GemmProblem& shape) {
  const GemmTuning& forced = shape.forced;
  const GemmKernel& wide = shape.kernels.wide;
  const int narrow = shape.kernels.streaming.max_width;
  int width = std::min(roomy_width(shape), wide.max_width);
  while (stages_that_fit(shape, wide, wide.max_warpgroups, width) < 2) width -= 16;
  if (forced.schedule == GemmSchedule::streaming) return std::min(width, narrow);
  if (forced.schedule != GemmSchedule::automatic || forced.width > 0) return width;
  while (width > narrow && !fills_gpu(shape, width, wide.max_warpgroups * wide.panels)) width -= 16;
  return busy_rows(shape) <= narrow ? std::min(width, narrow) : width;
}

/// For a format whose blocks are so large that they leave room only for narrow tiles.
bool has_many_rows(const GemmProblem& shape, int width) {
  const GemmKernel& wide = shape.kernels.wide;
  return busy_rows(shape) > shape.kernels.streaming.max_width &&
         fills_gpu(shape, width, wide.max_warpgroups * wide.panels) && shape.forced.width == 0;
}

int streaming_warpgroups(const GemmProblem& shape, int width) {
  const GemmKernel& kernel = shape.kernels.streaming;
  // With fewer than three stages, memory would idle while one is read.
  int most = kernel.max_warpgroups;
  while (most > 1 && stages_that_fit(shape, kernel, most, width) < 3) --most;
  return has_many_waves(shape, width) ? most : balanced_warpgroups(shape, width, most);
}

void set_width(TileTable& table, int width) {
  table.width = width;
  table.unit = std::min(width, 16);
  table.clustered = false;
}

}  // namespace

GemmKernels kernels_for(const PackedWeight& weight, DType operand) {
  if (weight.compute == Compute::int8_group) return Instances::kernels<Int4ToGrouped8>();
  return choose_kernels<Instances>(weight.spec.format, weight_layout(weight), operand);
}

void configure_linear(TileTable& table, const GemmShape& shape) {
  set_width(table, choose_width(GemmProblem(shape)));
}

/// Gathering costs these loads nothing, so tokens are packed only on request.
LayerConfig configure_layer(TileTable& table, const GemmShape& up, const GemmShape& down) {
  set_width(table, std::min(choose_width(GemmProblem(up)), choose_width(GemmProblem(down))));
  return {.packs_input = tuning().input == InputPath::pack, .up_quantizes = false};
}

GemmConfig choose_config(const GemmShape& gemm, const TileTable& table) {
  const GemmProblem shape(gemm);
  const GemmTuning& forced = shape.forced;
  const int width = table.width;
  const bool is_wide = width > shape.kernels.streaming.max_width ||
                       forced.schedule >= GemmSchedule::wide ||
                       (forced.schedule == GemmSchedule::automatic && has_many_rows(shape, width));
  const GemmKernel& kernel = is_wide ? shape.kernels.wide : shape.kernels.streaming;
  const int warpgroups =
      is_wide ? kernel.max_warpgroups : pick(forced.warpgroups, streaming_warpgroups(shape, width));
  const int most_stages = stages_that_fit(shape, kernel, warpgroups, width);
  const int stages = pick(forced.stages, most_stages);
  check_fit(warpgroups, kernel.max_warpgroups, stages, most_stages);
  const int across = ceil_div(shape.layout.panels, warpgroups * kernel.panels);
  const int64_t row_tiles = most_row_tiles(shape, width);
  // A small expert stays in L2 while its row tiles take their turns.
  const bool loads_once =
      busy_rows(shape) <= width || shape.layout.expert_bytes <= shape.gpu.l2_bytes / 4;
  // A tile of a few blocks ends before its successor's claim would be back.
  const bool claims_tiles =
      shape.layout.blocks > 3 && row_tiles * across > int64_t{is_wide ? 1 : 2} * shape.gpu.sm_count;
  return {.schedule = is_wide ? GemmSchedule::wide : GemmSchedule::streaming,
          .kernel = kernel,
          .tiles = {.warpgroups = warpgroups,
                    .most_row_tiles = static_cast<int>(row_tiles),
                    .channel_tiles = across,
                    .swizzle_group = pick(forced.swizzle_group, loads_once ? 1 : 8),
                    .claims_tiles = claims_tiles},
          .ctas = static_cast<int>(std::min<int64_t>(row_tiles * across, shape.gpu.sm_count)),
          .shared = lay_out_shared(shape, kernel, warpgroups, width, stages)};
}

}  // namespace turnout::cuda::sm80
