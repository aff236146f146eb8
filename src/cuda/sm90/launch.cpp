// Hopper's row of the table of kernel families: finds a format's kernels, and launches its GEMM.
#include "core/report.h"
#include "cuda/common/runtime.h"
#include "cuda/sm90/config.h"
#include "cuda/weights/strided.h"
#include "turnout/error.h"

namespace turnout::cuda::sm90 {
namespace {

EpiloguePath choose_path(const EpilogueParams& epilogue, DType tokens) {
  if (epilogue.out_scales.present()) return EpiloguePath::swiglu;
  const DType out = epilogue.out.dtype;
  const bool is_silu = epilogue.gated && epilogue.activation.kind == ActivationKind::silu;
  const bool is_swiglu = is_silu && epilogue.activation == Activation{};
  if (is_swiglu && tokens == DType::float16 && out == DType::float32) return EpiloguePath::swiglu;
  if (!epilogue.staged || (element_bytes(tokens) == 2 && out != tokens))
    return EpiloguePath::general;
  if (!epilogue.activated && !epilogue.weight_last) return EpiloguePath::linear;
  if (out != DType::bfloat16) return EpiloguePath::general;
  if (!epilogue.activated) return EpiloguePath::weighted;
  if (!is_silu) return EpiloguePath::general;
  return is_swiglu ? EpiloguePath::swiglu : EpiloguePath::clamped_swiglu;
}

EpilogueParams complete_epilogue(const GemmJob& job) {
  EpilogueParams epilogue = job.epilogue;
  const Matrix& out = epilogue.out;
  epilogue.channels = static_cast<int32_t>(job.shape.weight.spec.out_features);
  epilogue.gated = job.shape.weight.gated;
  epilogue.staged = can_stage(out, job.out_is_padded ? 8 : epilogue.channels);
  const bool is_integer = out.dtype == DType::int32 || out.dtype == DType::int8;
  epilogue.reads_channels =
      !is_integer && (job.shape.layout.factor_offset != 0 || epilogue.bias.present() ||
                      epilogue.gate_bias.present());
  epilogue.path = job.shape.layout.gate == GatePlace::alternating
                      ? EpiloguePath::general
                      : choose_path(epilogue, job.tokens.rows.dtype);
  return epilogue;
}

void run_gemm(const GemmJob& job, cudaStream_t stream) {
  const PackedWeight& weight = job.shape.weight;
  const GemmConfig config = choose_config(job.shape, job.table, job.load_weights_early);
  const Matrix& rows = job.tokens.rows;
  const int bytes = element_bytes(rows.dtype);
  const GlobalRows global = {static_cast<const uint8_t*>(rows.data),
                             static_cast<int32_t>(rows.row_stride * bytes),
                             static_cast<int32_t>(weight.spec.in_features * bytes)};

  GemmParams params = {
      .weights = {.data = {weight, job.shape.shared},
                  .layout = job.shape.layout,
                  .groups = group_reading(weight.spec.format, job.shape.layout),
                  // Weights that nobody reads again should not push activations out of L2.
                  .eviction =
                      config.weights_read_once ? tile::Eviction::first : tile::Eviction::normal,
                  .load_early = job.load_weights_early},
      .tokens = {.rows = global,
                 .gather = job.tokens.gather,
                 .box_rows = config.box_rows,
                 .scales = job.tokens.scales,
                 .bulk_scales = config.schedule == GemmSchedule::unswapped &&
                                job.tokens.has_scale_columns && job.tokens.gather == nullptr},
      .tiles = {.table = job.table,
                .rows = static_cast<int32_t>(job.shape.rows),
                .claims = config.claims_tiles ? job.table.claims(job.index) : nullptr,
                .most_row_tiles = config.most_row_tiles,
                .channel_tiles = config.channel_tiles,
                .swizzle_group = config.swizzle_group},
      .epilogue = complete_epilogue(job),
      .shared = config.shared,
      .warpgroups = config.warpgroups};
  if (job.tokens.gather == nullptr) {
    params.token_map = map_rows(global.data, job.tokens.row_count, global.row_bytes,
                                global.stride_bytes, config.box_rows);
  }
  if (job.shape.layout.is_strided()) map_weight(params.weight_maps, weight, job.shape.layout);
  launch(config.kernel.entry,
         {.ctas = config.ctas,
          .threads = (config.warpgroups * 4 + config.kernel.loader_warps) * tile::warp_threads,
          .shared_bytes = config.shared.bytes,
          .pdl = true,
          .clustered = job.table.clustered},
         params, stream);
  report_kernel({.kernel = job.name,
                 .family = family.name,
                 .schedule = config.schedule,
                 .tile_tokens = job.table.cta_width(),
                 .tile_channels = config.warpgroups * config.kernel.panels * panel_rows,
                 .warpgroups = config.warpgroups,
                 .stages = config.shared.stages,
                 .cluster = job.table.clustered ? 2 : 1,
                 .ctas = config.ctas,
                 .gathers = job.tokens.gather != nullptr});
}

DecodeKernel decode_kernel(Format format, const WeightLayout& layout, DType operand) {
  return kernels_for(format, layout, operand).decode;
}

}  // namespace

/// Lists every format, so that a new one cannot take another's kernels unnoticed.
GemmKernels kernels_for(Format format, const WeightLayout& layout, DType tokens) {
  const FormatInfo info = format_info(format);
  switch (format) {
    case Format::bfloat16:
    case Format::float16:
      return layout.is_strided() ? strided_kernels(info.code_type, layout.order)
                                 : passthrough_kernels(info.code_type, false);
    case Format::int8:
    case Format::fp8:
    case Format::fp8_block:
      return layout.order == Order::tile
                 ? passthrough_kernels(info.code_type, info.block_outputs > 1)
                 : byte_kernels(info.code_type, tokens);
    case Format::int4:
      if (layout.order == Order::nibbles_to_8) return int4_to_8_kernels(tokens, layout.block);
      return layout.block.scale_type == tokens ? grouped_int4_kernels(layout.block)
                                               : int4_kernels(tokens);
    case Format::mxfp4:
    case Format::nvfp4: return fp4_kernels(info.scale, tokens);
    // clang-format off
    case Format::q4_0: case Format::q4_1: case Format::q5_0: case Format::q5_1: case Format::q8_0:
    case Format::q2_k: case Format::q3_k: case Format::q4_k: case Format::q5_k: case Format::q6_k:
    case Format::iq4_nl: case Format::iq4_xs: case Format::gguf_mxfp4: case Format::gguf_nvfp4:
    // clang-format on
    case Format::float32: break;
  }
  throw ValueError(std::string("Hopper has no kernel for ") + info.name + " weights; use the CPU");
}

const KernelFamily family = {.name = "sm_90a",
                             .gpus = "a Hopper GPU (H100, H200; compute capability 9.0)",
                             .major = 9,
                             .minor = 0,
                             .sm_shared_bytes = sm_shared_bytes,
                             .configure_linear = configure_linear,
                             .configure_layer = configure_layer,
                             .run_gemm = run_gemm,
                             .decode_kernel = decode_kernel};

}  // namespace turnout::cuda::sm90
