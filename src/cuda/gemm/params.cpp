#include "cuda/gemm/params.h"

namespace turnout::cuda {
namespace {

EpiloguePath choose_path(const EpilogueParams& epilogue, DType tokens, Compute compute) {
  const DType out = epilogue.out.dtype;
  if (out == DType::float8_e4m3) return EpiloguePath::swiglu;
  const bool is_silu = epilogue.gated && epilogue.activation.kind == ActivationKind::silu;
  const bool is_swiglu = is_silu && epilogue.activation == Activation{};
  if (is_swiglu && epilogue.overflows.present()) return EpiloguePath::swiglu;
  if (is_swiglu && compute == Compute::int8_group)
    return out == DType::float32 ? EpiloguePath::swiglu : EpiloguePath::general;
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
                      : choose_path(epilogue, job.tokens.rows.dtype, job.shape.weight.compute);
  return epilogue;
}

}  // namespace

CommonGemmParams common_params(const GemmJob& job, const TileConfig& config) {
  const PackedWeight& weight = job.shape.weight;
  const Matrix& rows = job.tokens.rows;
  const int bytes = element_bytes(rows.dtype);
  return {.weights = {.data = {weight, job.shape.shared},
                      .layout = job.shape.layout,
                      .groups = group_reading(weight.spec.format, job.shape.layout)},
          .tokens = {.rows = {static_cast<const uint8_t*>(rows.data),
                              static_cast<int32_t>(rows.row_stride * bytes),
                              static_cast<int32_t>(weight.spec.in_features * bytes)},
                     .gather = job.tokens.gather,
                     .scales = job.tokens.scales},
          .tiles = {.table = job.table,
                    .rows = static_cast<int32_t>(job.shape.rows),
                    .claims = config.claims_tiles ? job.table.claims(job.index) : nullptr,
                    .most_row_tiles = config.most_row_tiles,
                    .channel_tiles = config.channel_tiles,
                    .swizzle_group = config.swizzle_group},
          .epilogue = complete_epilogue(job),
          .warpgroups = config.warpgroups};
}

}  // namespace turnout::cuda
