#include "cuda/sm90/launch.h"

#include "cuda/common/runtime.h"
#include "cuda/weights/strided.h"

namespace turnout::cuda {
namespace {

GemmKernels kernels_for(Format format, const WeightLayout& layout, DType tokens) {
  switch (layout.order) {
    case Order::tile: return in_place_kernels(format);
    case Order::bytes_to_16: return byte_kernels(format, tokens);
    case Order::nibbles_to_8: return int4_to_8_kernels(tokens, layout.block);
    case Order::strided_rows:
    case Order::strided_columns: return strided_kernels(format, layout.order);
    default:
      return format == Format::int4 ? int4_kernels(tokens, layout.block)
                                    : fp4_kernels(format, tokens);
  }
}

Finish choose_finish(const EpilogueParams& epilogue, DType tokens) {
  if (epilogue.out_scales.present()) return Finish::swiglu;
  const DType out = epilogue.out.dtype;
  if (!epilogue.staged || epilogue.weight_last || (element_bytes(tokens) == 2 && out != tokens)) {
    return Finish::general;
  }
  if (!epilogue.activated) return Finish::linear;
  const bool swiglu =
      epilogue.gated && epilogue.activation == Activation{} && out == DType::bfloat16;
  return swiglu ? Finish::swiglu : Finish::general;
}

EpilogueParams complete_epilogue(const GemmJob& job) {
  EpilogueParams epilogue = job.epilogue;
  const Matrix& out = epilogue.out;
  epilogue.channels = static_cast<int32_t>(job.weight.spec.out_features);
  epilogue.gated = job.weight.gated;
  epilogue.staged = can_stage(out, job.out_is_padded ? 8 : epilogue.channels);
  const bool is_integer = out.dtype == DType::int32 || out.dtype == DType::int8;
  epilogue.reads_channels =
      !is_integer && (job.shape.layout.factor_offset != 0 || epilogue.bias.present() ||
                      epilogue.gate_bias.present());
  epilogue.finish = job.shape.layout.gate == GatePlace::alternating
                        ? Finish::general
                        : choose_finish(epilogue, job.tokens.rows.dtype);
  return epilogue;
}

}  // namespace

GroupReading group_reading(Format format, const WeightLayout& layout) {
  const BlockLayout& block = layout.block;
  GroupReading reading = {.has_halves = layout.gate == GatePlace::first_half};
  for (int span = 0; span < block_spans; ++span) {
    reading.scale_offsets[span] = block.scale_at(span * block.groups / block_spans, 0);
    reading.zero_offsets[span] = block.zero_at(span * block.groups / block_spans, 0);
  }
  const bool is_float32 = block.scale_type == DType::float32;
  reading.pair_bytes = block.scale_pair_bytes;
  reading.second_word = is_float32 ? 4 : 0;
  reading.selectors[0] = block.scale_offset == 0 ? 0x7654 : (is_float32 ? 0x3210 : 0x1044);
  reading.selectors[1] = is_float32 ? reading.selectors[0] : 0x3244;
  reading.is_float16 = block.scale_type == DType::float16;
  reading.zero_mask = block.zero_offset != 0 ? 0xFFFF : 0;
  reading.fixed_zeros = block.zero_offset != 0 ? 0 : (format == Format::int4 ? 0x0808 : 0x8080);
  return reading;
}

bool can_stage(const Matrix& out, int64_t channels) {
  return element_bytes(out.dtype) == 2 && has_aligned_rows(out) && out.row_stride < (1 << 30) &&
         channels % 8 == 0;
}

GemmShape gemm_shape(const PackedWeight& weight, DType tokens, int64_t rows, int64_t most_rows,
                     int sm_count) {
  const WeightLayout layout = weight_layout(weight);
  return {.kernels = kernels_for(weight.spec.format, layout, tokens),
          .layout = layout,
          .rows = rows,
          .experts = weight.spec.experts,
          .tokens = most_rows,
          .sm_count = sm_count};
}

void run_gemm(const GemmJob& job, cudaStream_t stream) {
  const GemmConfig config = choose_config(job.shape, job.table, job.load_weights_early, job.forced);
  const Matrix& rows = job.tokens.rows;
  const int bytes = element_bytes(rows.dtype);
  const tile::GlobalRows global = {static_cast<const uint8_t*>(rows.data),
                                   static_cast<int32_t>(rows.row_stride * bytes),
                                   static_cast<int32_t>(job.weight.spec.in_features * bytes)};

  GemmParams params = {
      .weights = {.data = static_cast<const uint8_t*>(job.weight.data),
                  .layout = job.shape.layout,
                  .groups = group_reading(job.weight.spec.format, job.shape.layout),
                  // Weights that nobody reads again should not push activations out of L2.
                  .eviction =
                      config.weights_read_once ? tile::Eviction::first : tile::Eviction::normal,
                  .load_early = job.load_weights_early},
      .tokens = {.rows = global,
                 .gather = job.tokens.gather,
                 .box_rows = config.box_rows,
                 .scales = job.tokens.scales,
                 .bulk_scales = config.is_unswapped && job.tokens.has_scale_columns &&
                                job.tokens.gather == nullptr},
      .tiles = {.table = job.table,
                .rows = static_cast<int32_t>(job.shape.rows),
                .claims = config.claims_tiles ? job.table.claims(job.product) : nullptr,
                .most_row_tiles = config.most_row_tiles,
                .channel_tiles = config.channel_tiles,
                .band = config.band},
      .epilogue = complete_epilogue(job),
      .shared = config.shared,
      .warpgroups = config.warpgroups};
  if (job.tokens.gather == nullptr) {
    params.token_map = map_rows(global.data, job.tokens.row_count, global.row_bytes,
                                global.stride_bytes, config.box_rows);
  }
  if (job.shape.layout.is_strided()) map_weight(params.weight_maps, job.weight, job.shape.layout);
  launch(config.kernel.entry,
         {.blocks = config.blocks,
          .threads = (config.warpgroups * 4 + config.kernel.loader_warps) * tile::warp_threads,
          .shared_bytes = config.shared.bytes,
          .chained = true,
          .paired = job.table.paired},
         params, stream);
}

}  // namespace turnout::cuda
