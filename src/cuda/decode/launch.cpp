// The thresholds come from benchmarks/gpu/sweep.py on an H100.
#include "cuda/decode/launch.h"

#include <algorithm>

#include "core/formats.h"
#include "core/report.h"
#include "core/tuning.h"
#include "cuda/activations/input.h"
#include "cuda/common/runtime.h"
#include "cuda/decode/params.h"
#include "cuda/weights/strided.h"

namespace turnout::cuda {
namespace {

constexpr int least_stages = 2 * decode_warpgroups;
/// With more stages, the rows that CTAs exchange would only queue behind more weight loads.
constexpr int most_stages = 7;
/// What memory can deliver between the routing and the first weight load.
constexpr int64_t idle_bytes = 3 << 20;
constexpr int64_t max_token_stride = 1 << 28;  // Keeps offsets within x in 32 bits.

struct Buffers {
  uint64_t* grid_barrier;
  tile::Quad* exchanged;
  Matrix inner;
  Matrix shared_inner;
  Matrix outputs;
  size_t exchanged_bytes;
  size_t bytes;

  /// `shared` is an expert with GEMMs of its own, or null.
  Buffers(void* base, const Experts& experts, const Experts* shared, int64_t tokens, int64_t slots,
          DType dtype) {
    const WeightSpec& down = experts.down.spec;
    const DType type = inner_type(experts.down, dtype);
    WorkspaceCutter workspace(base);
    grid_barrier = workspace.take<uint64_t>(1);
    const size_t before = workspace.used_bytes();
    exchanged = workspace.take<tile::Quad>(1);
    inner = take_rows(workspace, type, tokens * slots, down.in_features);
    if (shared != nullptr)
      shared_inner = take_rows(workspace, type, tokens, shared->down.spec.in_features);
    outputs = take_rows(workspace, dtype, tokens * slots, down.out_features);
    bytes = workspace.used_bytes();
    exchanged_bytes = bytes - before;
  }
};

bool is_small(int64_t tokens, int64_t slots) {
  return tokens <= max_decode_tokens && slots > 0 && slots <= max_decode_slots &&
         tokens * slots <= max_decode_routes;
}

bool reads_input(const LayerCall& call) {
  return call.x.dtype == call.out.dtype && has_aligned_rows(matrix_of(call.x)) &&
         call.x.shape[1] % 8 == 0 && call.x.strides[0] <= max_token_stride;
}

/// Every CTA quantizes all tokens itself, which for many takes longer than a launch that shares it.
bool is_faster(const LayerCall& call) {
  return call.experts.up.compute == Compute::native || call.x.shape[0] * call.x.shape[1] <= 32768;
}

/// Describes a layer to the kernel of its up GEMM's format.
class Planner {
 public:
  Planner(const FusedCall& call, const Gpu& gpu)
      : call_(call),
        family_(gpu.family),
        type_(operand_type(call.experts.up, call.out.dtype)),
        kernel_(kernel_for(call.experts.up)) {}

  const DecodeKernel& kernel() const { return kernel_; }

  /// Whether the kernel can run both of the routed experts' GEMMs.
  bool takes_routed() const {
    const PackedWeight& down = call_.experts.down;
    return kernel_for(down).entry == kernel_.entry || (is_companion(down) && !is_float(down));
  }

  /// The same for a shared expert, which must take the tokens as the routed ones do.
  bool takes(const Experts& shared) const {
    const auto takes_weight = [&](const PackedWeight& weight) {
      return !weight.in_place.present && operand_type(weight, call_.out.dtype) == type_ &&
             (kernel_for(weight).entry == kernel_.entry || is_companion(weight));
    };
    return !call_.experts.up.in_place.present && takes_weight(shared.up) &&
           takes_weight(shared.down) && !call_.experts.up_static_scales.present() &&
           !shared.up_static_scales.present();
  }

  DecodeParams params(const Buffers& buffers) const {
    const auto tokens = static_cast<int32_t>(call_.x.shape[0]);
    DecodeParams params = {
        .route = call_.route(),
        .ids = matrix_of(call_.ids),
        .weights = matrix_of(call_.weights),
        .expert_map = matrix_of(call_.options.expert_map),
        .expert_map_size = call_.options.expert_map.shape[0],
        .tokens = tokens,
        .slots = call_.slots(),
        .by_slots = Divisor(call_.slots()),
        .experts = call_.all_experts(),
        .follows_router = call_.follows_router,
        .first_staging_warp = tokens <= 2 && !has_row_scales() ? tokens : 0,
        .grid_barrier = buffers.grid_barrier,
        .exchanged = buffers.exchanged,
        .exchanged_quads = static_cast<int32_t>(buffers.exchanged_bytes / sizeof(tile::Quad)),
        .eviction = tile::Eviction::first,
        .addend = matrix_of(call_.options.addend),
        .out = matrix_of(call_.out)};
    DecodeGemm* const gemms = params.gemms;
    describe(gemms[0], gemms[1], call_.experts, buffers.inner, buffers.outputs);
    gemms[0].weights = {call_.experts.up, call_.shared_up()};
    if (const WeightLayout& up = gemms[0].layout; tokens <= 2 && !up.is_strided()) {
      const int64_t each = idle_bytes / (int64_t{tokens} * params.slots * up.panels) / 128 * 128;
      params.prefetched_bytes =
          static_cast<int32_t>(std::min(each, int64_t{up.blocks} * up.block.bytes));
    }
    gemms[1].weights = {call_.experts.down, call_.shared_down()};
    if (call_.shared != nullptr && !call_.shared_is_alike) {
      describe(gemms[2], gemms[3], *call_.shared, buffers.shared_inner, buffers.outputs);
      gemms[2].first_job = gemms[3].first_job = shared_job;
      params.shared_size =
          static_cast<float>(gemms[2].layout.expert_bytes + gemms[3].layout.expert_bytes) /
          static_cast<float>(gemms[0].layout.expert_bytes + gemms[1].layout.expert_bytes);
      params.shared_slots = {~uint64_t{0}};
      for (int token = 0; token < tokens; ++token) {
        params.shared_slots.bytes &= Slots::only(token, call_.routing.top_k).bytes;
      }
    }
    return params;
  }

  /// It has too few stages if the budget is too small.
  DecodeShared lay_out_shared(const DecodeParams& params, int budget) const {
    int blocks = 0;
    int parts = 0;
    bool has_factors = false;
    DecodeShared shared;
    for (const DecodeGemm& gemm : params.gemms) {
      const WeightLayout& layout = gemm.layout;
      blocks = std::max(blocks, layout.blocks);
      parts = std::max(parts, layout.blocks * layout.block_inputs * element_bytes(type_) / 16);
      shared.factor_offset = std::max(shared.factor_offset, gemm.chunk_blocks * layout.block.bytes);
      has_factors |= layout.factor_offset != 0;
    }
    constexpr int overhang = 128;  // What wgmma reads for the unused columns.
    shared.slots = sizeof(DecodeStorage);
    shared.keys = {shared.slots + params.experts * static_cast<int>(sizeof(Slots)),
                   params.route.key_count() * 4};
    shared.block_scales = round_up(shared.keys.at(params.tokens), 8);
    const int groups = call_.experts.up.compute == Compute::int8_group ? block_spans : 1;
    const int scale_bytes = element_bytes(type_) == 1 ? blocks * groups * max_decode_tokens * 4 : 0;
    shared.rows = round_up(shared.block_scales + scale_bytes, 128);
    shared.pitch = ((kernel_.uses_mma_sync ? parts : params.tokens) | 1) * 16;
    const int rows_end =
        shared.rows + (kernel_.uses_mma_sync ? params.tokens : parts) * shared.pitch + overhang;
    shared.pipeline = {
        round_up(rows_end, params.gemms[0].layout.is_strided() ? strided_alignment : 128),
        round_up(shared.factor_offset + (has_factors ? panel_rows * 4 : 0), 128)};
    const int forced = tuning().decode_stages;
    shared.stages = std::min((budget - shared.pipeline.offset) / shared.pipeline.item_bytes,
                             forced > 0 ? std::min(forced, max_decode_stages) : most_stages);
    shared.by_stages = Divisor(std::max(shared.stages, 1));
    shared.bytes = budget;
    return shared;
  }

 private:
  static bool is_float(const PackedWeight& weight) {
    return !format_info(weight.spec.format).is_quantized();
  }

  /// All math warps agree on such a scale.
  bool has_row_scales() const {
    const ActivationQuantization tokens = activation_quantization(call_.experts.up);
    return tokens.present() && tokens.group == 0;
  }

  /// Whether it has the second format that the kernel runs. See `CompanionOf` in kernel.cuh.
  bool is_companion(const PackedWeight& weight) const {
    const PackedWeight& up = call_.experts.up;
    if (has_q6_k_companion(up.spec.format)) return weight.spec.format == Format::q6_k;
    return kernel_.uses_mma_sync && is_float(weight) && !is_float(up);
  }

  DecodeKernel kernel_for(const PackedWeight& weight) const {
    return family_.decode_kernel(weight, operand_type(weight, call_.out.dtype));
  }

  DecodeGemm gemm_of(const PackedWeight& weight) const {
    const WeightLayout layout = weight_layout(weight);
    const int chunk_blocks = is_companion(weight) ? 1 : kernel_.chunk_blocks;
    const int runs = ceil_div(layout.blocks * layout.block_inputs, 8 * tile::warp_threads);
    return {.weights = {weight, nullptr},
            .layout = layout,
            .by_panels = Divisor(layout.panels),
            .chunk_blocks = chunk_blocks,
            .chunks = ceil_div(layout.blocks, chunk_blocks),
            .is_companion = is_companion(weight),
            .groups = group_reading(weight.spec.format, layout),
            .inputs = static_cast<int32_t>(round_up<int64_t>(weight.spec.in_features, 8)),
            .channels = static_cast<int32_t>(weight.spec.out_features),
            .runs = runs,
            .by_runs = Divisor(runs),
            .gated = weight.gated};
  }

  void describe(DecodeGemm& up, DecodeGemm& down, const Experts& experts, const Matrix& inner,
                const Matrix& outputs) const {
    up = gemm_of(experts.up);
    up.source = matrix_of(call_.x);
    up.out = inner;
    up.stages_by_job = quantizes_by_route(experts);
    up.weight_first = experts.weights_on_input;
    up.static_scales = matrix_of(experts.up_static_scales);
    up.activation = experts.activation;
    up.is_swiglu = up.gated && experts.activation == Activation{};
    up.has_biases = experts.up_bias.present() || experts.gate_bias.present();
    up.bias = matrix_of(experts.up_bias);
    up.gate_bias = matrix_of(experts.gate_bias);
    down = gemm_of(experts.down);
    down.is_down = down.stages_by_job = true;
    down.source = inner;
    down.out = outputs;
    down.has_biases = experts.down_bias.present();
    down.weight_first = !experts.weights_on_input && !down.has_biases;
    down.weight_last = !experts.weights_on_input && down.has_biases;
    down.static_scales = matrix_of(experts.down_static_scales);
    down.bias = matrix_of(experts.down_bias);
    if (up.stages_by_job) return;
    down.dealt_panels = up.layout.panels;
    down.panels_per_dealt_panel = (up.layout.blocks + down.layout.blocks / 2) / down.layout.blocks;
  }

  const FusedCall& call_;
  const KernelFamily& family_;
  DType type_;
  DecodeKernel kernel_;
};

}  // namespace

size_t decode_workspace_bytes(const Experts& experts, int64_t tokens, int64_t slots, DType dtype) {
  return is_small(tokens, slots) ? Buffers(nullptr, experts, nullptr, tokens, slots, dtype).bytes
                                 : 0;
}

bool try_decode(const FusedCall& call, const Resources& resources, const Gpu& gpu) {
  const int64_t tokens = call.x.shape[0];
  const LayerPath forced = tuning().path;
  if (!is_small(tokens, call.slots()) || forced == LayerPath::separate ||
      (forced != LayerPath::decode && !is_faster(call)) || !reads_input(call)) {
    return false;
  }
  const Planner planner(call, gpu);
  const Experts* const unlike = call.shared_is_alike ? nullptr : call.shared;
  const Buffers buffers(resources.workspace, call.experts, unlike, tokens, call.slots(),
                        call.out.dtype);
  if (!planner.takes_routed() || (unlike != nullptr && !planner.takes(*unlike)) ||
      buffers.bytes > resources.workspace_bytes) {
    return false;
  }
  DecodeParams params = planner.params(buffers);
  const auto fits = [&](int budget, int stages) {
    params.shared = planner.lay_out_shared(params, budget - reserved_shared_bytes);
    return params.shared.stages >= stages;
  };
  // With half an SM, a CTA is resident before the previous kernel ends. Beside the router's few
  // CTAs it asks for a little more, or two of its own would land on an SM that is empty.
  const int whole = gpu.sm_shared_bytes;
  if (!(gpu.has_tma() && fits(whole / 2 + (call.follows_router ? 1024 : 0), least_stages + 1)) &&
      !fits(whole, gpu.has_tma() ? least_stages : decode_warpgroups + 1)) {
    return false;
  }
  for (int i = 0; i < 2 && params.gemms[0].layout.is_strided(); ++i) {
    const PackedWeight& weight = i == 0 ? call.experts.up : call.experts.down;
    const WeightLayout& layout = params.gemms[i].layout;
    gpu.has_tma() ? map_weight(&params.weight_maps[i + i], weight, layout)
                  : describe_weight(&params.weight_tensors[i + i], weight, layout);
  }
  const int wanted = tuning().decode_ctas > 0 ? tuning().decode_ctas : gpu.sm_count;
  const int ctas = std::clamp(wanted, unlike != nullptr ? 2 : 1, max_decode_ctas);
  launch(planner.kernel().entry,
         {.ctas = ctas,
          .threads = decode_threads(gpu.has_tma()),
          .shared_bytes = params.shared.bytes,
          .pdl = true},
         params, static_cast<cudaStream_t>(resources.stream));
  report_kernel({.kernel = "decode",
                 .family = gpu.name(),
                 .tile_tokens = max_decode_tokens,
                 .tile_channels = panel_rows,
                 .warpgroups = decode_warpgroups,
                 .stages = params.shared.stages,
                 .cluster = 1,
                 .ctas = ctas});
  return true;
}

}  // namespace turnout::cuda
