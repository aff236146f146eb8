// The thresholds come from benchmarks/gpu/sweep.py on an H100.
#include "cuda/decode/launch.h"

#include <algorithm>

#include "core/report.h"
#include "core/tuning.h"
#include "cuda/activations/input.h"
#include "cuda/common/runtime.h"
#include "cuda/decode/params.h"
#include "cuda/weights/strided.h"

namespace turnout::cuda {
namespace {

constexpr int max_tokens = decode_math_threads / tile::warp_threads;  // A warp routes each.
constexpr int least_stages = 2 * decode_warpgroups;
/// With more stages, the rows that CTAs exchange would only queue behind more weight loads.
constexpr int most_stages = 9;
constexpr int max_channels = 1 << 20;  // Keeps offsets within the rows in 32 bits.

struct Buffers {
  uint64_t* grid_barrier;
  tile::Quad* exchanged;
  Matrix inner;
  Matrix outputs;
  size_t exchanged_bytes;
  size_t bytes;

  Buffers(void* base, const Experts& experts, int64_t routes, DType dtype) {
    const WeightSpec& down = experts.down.spec;
    WorkspaceCutter workspace(base);
    grid_barrier = workspace.take<uint64_t>(1);
    const size_t before = workspace.used_bytes();
    exchanged = workspace.take<tile::Quad>(1);
    inner = take_rows(workspace, inner_type(experts.down, dtype), routes, down.in_features);
    outputs = take_rows(workspace, dtype, routes, down.out_features);
    bytes = workspace.used_bytes();
    exchanged_bytes = bytes - before;
  }
};

bool is_small(int64_t tokens, int64_t top_k) {
  return tokens <= max_tokens && top_k > 0 && tokens * top_k <= max_decode_routes;
}

/// This kernel loads an expert's weights for each route, where a GEMM loads them once for all. So
/// it wins only while few routes are likely to share an expert.
bool is_faster(const LayerCall& call) {
  const int64_t other_routes = (call.x.shape[0] - 1) * call.routing.top_k;
  return other_routes * 4 <= call.experts.up.spec.experts;
}

bool reads_input(const LayerCall& call) {
  return call.x.dtype == call.out.dtype && has_aligned_rows(matrix_of(call.x)) &&
         call.x.shape[1] % 8 == 0 && call.x.shape[1] <= max_channels &&
         call.experts.down.spec.out_features <= max_channels &&
         call.experts.down.spec.in_features <= max_channels;
}

DecodeGemm gemm_of(const PackedWeight& weight, const WeightLayout& layout) {
  return {.data = static_cast<const uint8_t*>(weight.data),
          .layout = layout,
          .groups = group_reading(weight.spec.format, layout),
          .inputs = static_cast<int32_t>(round_up<int64_t>(weight.spec.in_features, 8)),
          .channels = static_cast<int32_t>(weight.spec.out_features),
          .gated = weight.gated};
}

/// With a `budget` of half an SM, the next layer's CTA is resident by the time that this one ends.
DecodeShared lay_out_shared(const DecodeParams& params, int chunk_blocks, int value_bytes,
                            int budget) {
  const WeightLayout& up = params.gemms[0].layout;
  const WeightLayout& down = params.gemms[1].layout;
  const int blocks = std::max(up.blocks, down.blocks);
  constexpr int overhang = 128;  // What wgmma reads for the unused columns.
  const int row_bytes = blocks * up.block_inputs * value_bytes + overhang;
  DecodeShared shared;
  shared.block_scales = sizeof(DecodeStorage);
  shared.keys = shared.block_scales + blocks * 4;
  shared.row = round_up(shared.keys + params.tokens * params.route.key_count() * 4, 128);
  shared.factor_offset = chunk_blocks * std::max(up.block.bytes, down.block.bytes);
  const bool has_factors = up.factor_offset != 0 || down.factor_offset != 0;
  shared.pipeline = {round_up(shared.row + row_bytes, up.is_strided() ? strided_alignment : 128),
                     round_up(shared.factor_offset + (has_factors ? panel_rows * 4 : 0), 128)};
  shared.stages =
      std::min((budget - shared.pipeline.offset) / shared.pipeline.item_bytes,
               tuning().decode_stages > 0 ? std::min(tuning().decode_stages, max_decode_stages)
                                          : most_stages);
  shared.bytes = budget;
  return shared;
}

DecodeParams params_of(const LayerCall& call, const Buffers& buffers, const WeightLayout& up_layout,
                       const WeightLayout& down_layout) {
  const Experts& experts = call.experts;
  DecodeGemm up = gemm_of(experts.up, up_layout);
  up.source = matrix_of(call.x);
  up.out = buffers.inner;
  up.weight_first = experts.weights_on_input;
  up.static_scales = matrix_of(experts.up_static_scales);
  up.bias = matrix_of(experts.up_bias);
  up.gate_bias = matrix_of(experts.gate_bias);
  DecodeGemm down = gemm_of(experts.down, down_layout);
  down.source = buffers.inner;
  down.out = buffers.outputs;
  down.weight_first = !experts.weights_on_input && !experts.down_bias.present();
  down.weight_last = !experts.weights_on_input && experts.down_bias.present();
  down.static_scales = matrix_of(experts.down_static_scales);
  down.bias = matrix_of(experts.down_bias);
  return {.route = call.logits.present() ? route_params(call.logits, call.routing) : RouteParams{},
          .ids = matrix_of(call.ids),
          .weights = matrix_of(call.weights),
          .expert_map = matrix_of(call.options.expert_map),
          .expert_map_size = call.options.expert_map.shape[0],
          .tokens = static_cast<int32_t>(call.x.shape[0]),
          .top_k = call.routing.top_k,
          .experts = static_cast<int32_t>(experts.up.spec.experts),
          .grid_barrier = buffers.grid_barrier,
          .exchanged = buffers.exchanged,
          .exchanged_quads = static_cast<int32_t>(buffers.exchanged_bytes / sizeof(tile::Quad)),
          .eviction = tile::Eviction::first,
          .gemms = {up, down},
          .activation = experts.activation,
          .addend = matrix_of(call.options.addend),
          .out = matrix_of(call.out)};
}

}  // namespace

size_t decode_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k, DType dtype) {
  return is_small(tokens, top_k) ? Buffers(nullptr, experts, tokens * top_k, dtype).bytes : 0;
}

bool try_decode(const LayerCall& call, const Resources& resources, const Gpu& gpu) {
  const LayerPath forced = tuning().path;
  if (!is_small(call.x.shape[0], call.routing.top_k) || forced == LayerPath::separate ||
      (forced != LayerPath::decode && !is_faster(call)) || !reads_input(call)) {
    return false;
  }
  const Experts& experts = call.experts;
  const DType type = operand_type(experts.up, call.out.dtype);
  const WeightLayout up = weight_layout(experts.up);
  const WeightLayout down = weight_layout(experts.down);
  const KernelFamily& family = gpu.family;
  const DecodeKernel kernel = family.decode_kernel(experts.up.spec.format, up, type);
  const DType down_type = operand_type(experts.down, call.out.dtype);
  if (kernel.entry != family.decode_kernel(experts.down.spec.format, down, down_type).entry)
    return false;

  const int routes = static_cast<int>(call.x.shape[0]) * call.routing.top_k;
  const Buffers buffers(resources.workspace, experts, routes, call.out.dtype);
  DecodeParams params = params_of(call, buffers, up, down);
  const auto fits = [&](int budget) {
    params.shared =
        lay_out_shared(params, kernel.chunk_blocks, type == DType::float16 ? 4 : 2, budget);
    return params.shared.stages >= least_stages;
  };
  if (!fits(family.sm_shared_bytes / 2 - reserved_shared_bytes) &&
      !fits(family.sm_shared_bytes - reserved_shared_bytes)) {
    return false;
  }
  if (up.is_strided()) {
    map_weight(&params.weight_maps[0], experts.up, up);
    map_weight(&params.weight_maps[2], experts.down, down);
  }
  const int wanted = tuning().decode_ctas > 0 ? tuning().decode_ctas : gpu.sm_count;
  const int ctas = std::clamp(wanted, routes, max_decode_ctas);
  launch(
      kernel.entry,
      {.ctas = ctas, .threads = decode_threads, .shared_bytes = params.shared.bytes, .pdl = true},
      params, static_cast<cudaStream_t>(resources.stream));
  report_kernel({.kernel = "decode",
                 .family = family.name,
                 .tile_tokens = 1,
                 .tile_channels = panel_rows,
                 .warpgroups = decode_warpgroups,
                 .stages = params.shared.stages,
                 .cluster = 1,
                 .ctas = ctas});
  return true;
}

}  // namespace turnout::cuda
