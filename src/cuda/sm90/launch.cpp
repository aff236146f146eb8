// Hopper's row of the table of kernel families: finds a format's kernels, and launches its GEMM.
#include "core/report.h"
#include "cuda/common/runtime.h"
#include "cuda/sm90/config.h"
#include "cuda/weights/strided.h"

namespace turnout::cuda::sm90 {
namespace {

void run_gemm(const GemmJob& job, cudaStream_t stream) {
  const PackedWeight& weight = job.shape.weight;
  const GemmConfig config = choose_config(job.shape, job.table, job.load_weights_early);
  GemmParams params = {common_params(job, config.tiles)};
  params.shared = config.shared;
  // Weights that nobody reads again should not push activations out of L2.
  params.eviction = config.weights_read_once ? tile::Eviction::first : tile::Eviction::normal;
  params.load_weights_early = job.load_weights_early;
  // Tiles are numbered by whole swizzle groups, so the writer covers more than the reader takes.
  const int group = config.tiles.swizzle_group;
  const int early = job.hand_over.early_row_tiles + (job.index == 0 ? group - 1 : 0);
  params.first_late_tile = early / group * group * config.tiles.channel_tiles;
  if (job.index == 1 && params.first_late_tile > 0) params.awaited_writers = job.hand_over.writers;
  params.bulk_scales = config.schedule == GemmSchedule::unswapped && job.tokens.has_scale_columns &&
                       job.tokens.gather == nullptr;
  params.box_rows = config.box_rows;
  if (job.tokens.gather == nullptr) {
    const GlobalRows& rows = params.tokens.rows;
    params.token_map = map_rows(rows.data, job.tokens.row_count, rows.row_bytes, rows.stride_bytes,
                                config.box_rows);
  }
  if (job.shape.layout.is_strided()) map_weight(params.weight_maps, weight, job.shape.layout);
  launch(config.kernel.entry,
         {.ctas = config.ctas,
          .threads = (params.warpgroups * 4 + config.kernel.loader_warps) * tile::warp_threads,
          .shared_bytes = config.shared.bytes,
          .pdl = true,
          .clustered = job.table.clustered},
         params, stream);
  report_kernel({.kernel = job.name,
                 .family = job.shape.gpu.name(),
                 .schedule = config.schedule,
                 .tile_tokens = job.table.cta_width(),
                 .tile_channels = params.warpgroups * config.kernel.panels * panel_rows,
                 .warpgroups = params.warpgroups,
                 .stages = config.shared.stages,
                 .cluster = job.table.clustered ? 2 : 1,
                 .ctas = config.ctas,
                 .gathers = job.tokens.gather != nullptr});
}

DecodeKernel decode_kernel(const PackedWeight& weight, DType operand) {
  return choose_kernels<Instances>(weight.spec.format, weight_layout(weight), operand).decode;
}

}  // namespace

const KernelFamily family = {.configure_linear = configure_linear,
                             .configure_layer = configure_layer,
                             .run_gemm = run_gemm,
                             .decode_kernel = decode_kernel};

}  // namespace turnout::cuda::sm90
