// The launches of one MoE layer: the decode kernel alone, or plan, up GEMM, down GEMM, combine.
#include <algorithm>

#include "core/tuning.h"
#include "cuda/activations/combine.h"
#include "cuda/activations/input.h"
#include "cuda/common/runtime.h"
#include "cuda/decode/launch.h"
#include "cuda/operations.h"
#include "cuda/routing/plan.h"

namespace turnout::cuda {
namespace {

/// With a fixed scale for each expert, a token is quantized once for each of its routes.
bool quantizes_by_route(const Experts& experts) {
  const TensorView& scales = experts.up_static_scales;
  return scales.present() && scales.shape[0] > 1 && scales.strides[0] != 0;
}

struct Buffers {
  Matrix ids;
  Matrix weights;
  int32_t* chunk_counts = nullptr;
  PlanArrays plan;
  Matrix inner;
  Tokens inner_room;
  Tokens input_room;  ///< Dead once the up GEMM ends, so it shares memory with `outputs`.
  Matrix outputs;
  size_t bytes = 0;

  Buffers(void* base, const Experts& experts, int64_t tokens, int64_t top_k, DType dtype) {
    const int64_t rows = tokens * top_k;
    const WeightSpec& down = experts.down.spec;
    WorkspaceCutter workspace(base);
    ids = {workspace.take<int32_t>(rows), DType::int32, top_k, 1};
    weights = {workspace.take<float>(rows), DType::float32, top_k, 1};
    chunk_counts = workspace.take<int32_t>(chunk_count_entries(tokens, down.experts));
    plan.packed_token = workspace.take<int32_t>(rows);
    plan.packed_expert = workspace.take<int32_t>(rows);
    plan.inverse = workspace.take<int32_t>(rows);
    plan.packed_weight = workspace.take<float>(rows);
    plan.packed_rows = workspace.take<int32_t>(1);
    plan.table = {workspace.take<RowTile>(most_row_tiles(rows, down.experts, 8)),
                  workspace.take<int32_t>(tile_counters)};
    inner = take_rows(workspace, inner_type(experts.down, dtype), rows, down.in_features);
    const DType down_type = operand_type(experts.down, dtype);
    inner_room =
        take_tokens(workspace, experts.down, down_type, down_type == inner.dtype ? 0 : rows);
    WorkspaceCutter early = workspace;
    input_room =
        take_tokens(early, experts.up, operand_type(experts.up, dtype), std::max(rows, tokens));
    outputs = take_rows(workspace, dtype, rows, down.out_features);
    bytes = std::max(early.used_bytes(), workspace.used_bytes());
  }
};

class Layer {
 public:
  Layer(const LayerCall& call, const Resources& resources, const Gpu& gpu)
      : family_(gpu.family),
        call_(call),
        experts_(call.experts),
        stream_(static_cast<cudaStream_t>(resources.stream)),
        tokens_(call.x.shape[0]),
        rows_(tokens_ * call.routing.top_k),
        buffers_(resources.workspace, experts_, tokens_, call.routing.top_k, call.out.dtype),
        up_(shape_of(experts_.up, gpu, tuning().up)),
        down_(shape_of(experts_.down, gpu, tuning().down)) {
    up_.has_plain_epilogue = experts_.up.gated && experts_.activation == Activation{} &&
                             !experts_.up_bias.present() && !experts_.gate_bias.present() &&
                             buffers_.inner.dtype == DType::bfloat16;
    down_.has_plain_epilogue = !experts_.down_bias.present();
    config_ = family_.configure_layer(buffers_.plan.table, up_, down_);
  }

  void run() const {
    run_up(plan_and_prepare());
    run_down();
    combine({.out = matrix_of(call_.out),
             .rows = buffers_.outputs,
             .addend = matrix_of(call_.options.addend),
             .inverse = buffers_.plan.inverse,
             .tokens = static_cast<int32_t>(tokens_),
             .top_k = call_.routing.top_k,
             .channels = static_cast<int32_t>(experts_.down.spec.out_features)},
            stream_);
  }

 private:
  GemmShape shape_of(const PackedWeight& weight, const Gpu& gpu, const GemmTuning& forced) const {
    return {weight, operand_type(weight, call_.out.dtype), rows_, tokens_, gpu.sm_count, forced};
  }

  void convert_packed_rows(ConvertParams params, bool release_early) const {
    params.row_limit = buffers_.plan.packed_rows;
    if (params.static_scales.present()) params.row_expert = buffers_.plan.packed_expert;
    convert_rows(params, release_early, stream_);
  }

  Tokens plan_and_prepare() const {
    const Matrix x = matrix_of(call_.x);
    const bool by_route =
        (config_.packs_input || quantizes_by_route(experts_)) && !call_.options.x_scales.present();
    const Matrix static_scales = matrix_of(experts_.up_static_scales);
    Input input =
        by_route ? converted_input(x, rows_, {}, static_scales, experts_.up, buffers_.input_room)
                 : prepare_input(x, tokens_, matrix_of(call_.options.x_scales), static_scales,
                                 experts_.up, buffers_.input_room);
    if (!by_route && input.convert.conversion == Conversion::block_scale) {
      // Store each token's scales together, so that a gather finds the next one in L1.
      Matrix& scales = input.convert.scales;
      scales = input.tokens.scales = {scales.data, scales.dtype, up_.layout.blocks, 1};
    }
    const bool routes = call_.logits.present();
    plan_layer({.ids = routes ? buffers_.ids : matrix_of(call_.ids),
                .weights = routes ? buffers_.weights : matrix_of(call_.weights),
                .route = routes ? route_params(call_.logits, call_.routing) : RouteParams{},
                .expert_map = matrix_of(call_.options.expert_map),
                .expert_map_size = call_.options.expert_map.shape[0],
                .tokens = static_cast<int32_t>(tokens_),
                .top_k = call_.routing.top_k,
                .experts = static_cast<int32_t>(experts_.up.spec.experts),
                .chunk_counts = buffers_.chunk_counts,
                .out = buffers_.plan,
                .convert = by_route ? ConvertParams{} : input.convert},
               family_.sm_shared_bytes - reserved_shared_bytes, stream_);
    if (by_route) {
      input.convert.gather = buffers_.plan.packed_token;
      convert_packed_rows(input.convert, false);
    } else {
      input.tokens.gather = buffers_.plan.packed_token;
    }
    return input.tokens;
  }

  void run_up(const Tokens& tokens) const {
    family_.run_gemm(
        {.name = "up",
         .shape = up_,
         .tokens = tokens,
         .table = buffers_.plan.table,
         .epilogue = {.out = config_.up_quantizes ? buffers_.inner_room.rows : buffers_.inner,
                      .out_scales = config_.up_quantizes ? buffers_.inner_room.scales : Matrix{},
                      .activated = true,
                      .route_weights =
                          experts_.weights_on_input ? buffers_.plan.packed_weight : nullptr,
                      .bias = matrix_of(experts_.up_bias),
                      .gate_bias = matrix_of(experts_.gate_bias),
                      .activation = experts_.activation},
         .out_is_padded = true},
        stream_);
  }

  void run_down() const {
    const Input input = config_.up_quantizes ? Input{.tokens = buffers_.inner_room}
                                             : prepare_input(buffers_.inner, rows_, {},
                                                             matrix_of(experts_.down_static_scales),
                                                             experts_.down, buffers_.inner_room);

    // Before its own wait, the down GEMM reads only its weights and the plan.
    convert_packed_rows(input.convert, true);
    const bool weighs = !experts_.weights_on_input;
    family_.run_gemm({.name = "down",
                      .shape = down_,
                      .tokens = input.tokens,
                      .table = buffers_.plan.table,
                      .index = 1,
                      .load_weights_early = true,
                      .epilogue = {.out = buffers_.outputs,
                                   // Without a bias, the weight can join the token's scale.
                                   .weight_last = weighs && experts_.down_bias.present(),
                                   .route_weights = weighs ? buffers_.plan.packed_weight : nullptr,
                                   .bias = matrix_of(experts_.down_bias)},
                      .out_is_padded = true},
                     stream_);
  }

  const KernelFamily& family_;
  const LayerCall& call_;
  const Experts& experts_;
  cudaStream_t stream_;
  int64_t tokens_;
  int64_t rows_;
  Buffers buffers_;
  GemmShape up_;
  GemmShape down_;
  LayerConfig config_ = {};
};

}  // namespace

size_t layer_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k, DType dtype) {
  return std::max(Buffers(nullptr, experts, tokens, top_k, dtype).bytes,
                  decode_workspace_bytes(experts, tokens, top_k, dtype));
}

void layer(const LayerCall& call, const Resources& resources, const Gpu& gpu) {
  if (!try_decode(call, resources, gpu)) Layer(call, resources, gpu).run();
}

}  // namespace turnout::cuda
