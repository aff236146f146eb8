// The row of the table of kernel families for mma.sync: launches a GEMM.
#include "core/formats.h"
#include "core/report.h"
#include "cuda/common/runtime.h"
#include "cuda/sm80/config.h"
#include "cuda/weights/strided.h"

namespace turnout::cuda::sm80 {
namespace {

void run_gemm(const GemmJob& job, cudaStream_t stream) {
  const PackedWeight& weight = job.shape.weight;
  const GemmConfig config = choose_config(job.shape, job.table);
  GemmParams params = {common_params(job, config.tiles)};
  params.shared = config.shared;
  params.threads = params.warpgroups * tile::warpgroup_threads + loader_threads;
  params.panel_bytes = static_cast<int32_t>(job.shape.layout.block_at(0, 1, 0));
  params.last_scale = static_cast<int32_t>(
      activation_quantization(weight).scales_per_row(weight.spec.in_features) - 1);
  if (job.shape.layout.is_strided())
    describe_weight(params.weight_tensors, weight, job.shape.layout);
  launch(config.kernel.entry,
         {.ctas = config.ctas,
          .threads = params.threads,
          .shared_bytes = config.shared.bytes,
          .pdl = true},
         params, stream);
  report_kernel({.kernel = job.name,
                 .family = job.shape.gpu.name(),
                 .schedule = config.schedule,
                 .tile_tokens = job.table.width,
                 .tile_channels = params.warpgroups * config.kernel.panels * panel_rows,
                 .warpgroups = params.warpgroups,
                 .stages = config.shared.stages,
                 .cluster = 1,
                 .ctas = config.ctas,
                 .gathers = job.tokens.gather != nullptr});
}

DecodeKernel decode_kernel(const PackedWeight& weight, DType operand) {
  return kernels_for(weight, operand).decode;
}

}  // namespace

const KernelFamily family = {.configure_linear = configure_linear,
                             .configure_layer = configure_layer,
                             .run_gemm = run_gemm,
                             .decode_kernel = decode_kernel};

}  // namespace turnout::cuda::sm80
