// The launches of experts with LoRA: plan, up GEMM, its update with the activation, down GEMM, its
// update, and combine. With few tokens, each update is computed while its GEMM runs.
#include "cuda/activations/combine.h"
#include "cuda/routing/plan.h"
#include "cuda/training/kernels.h"
#include "cuda/training/operations.h"

namespace turnout::cuda {
namespace {

struct Buffers {
  Buffers(void* base, const AdaptedCall& call, const PackedWeight& up) {
    const PackedWeight& down = call.layer.experts.down;
    const int64_t tokens = call.layer.x.shape[0];
    const int64_t top_k = call.layer.routing.top_k;
    const int64_t rows = tokens * top_k;
    const DType dtype = call.layer.x.dtype;
    const int64_t converted = operand_type(down, dtype) == dtype ? 0 : rows;
    WorkspaceCutter workspace(base);
    const auto numbers = [&](int64_t count) { return workspace.take<int32_t>(count); };
    ids = {numbers(rows), DType::int32, top_k, 1};
    weights = {workspace.take<float>(rows), DType::float32, top_k, 1};
    chunk_counts = numbers(chunk_count_entries(tokens, up.spec.experts));
    plan = {.packed_token = numbers(rows),
            .packed_expert = numbers(rows),
            .inverse = numbers(rows),
            .packed_weight = workspace.take<float>(rows),
            .packed_rows = numbers(1),
            .table = {workspace.take<RowTile>(most_row_tiles(rows, up.spec.experts, 8) + 1),
                      workspace.take<TileCounters>(1)}};
    input_room = take_tokens(workspace, up, operand_type(up, dtype), converted);
    inner_room = take_tokens(workspace, down, operand_type(down, dtype), converted);
    pre = call.pre.present() ? matrix_of(call.pre)
                             : take_rows(workspace, dtype, rows, up.spec.out_features);
    inner = take_rows(workspace, dtype, rows, down.spec.in_features);
    outputs = take_rows(workspace, dtype, rows, down.spec.out_features);
    bytes = workspace.used_bytes();
  }

  Matrix ids;
  Matrix weights;
  int32_t* chunk_counts;
  PlanArrays plan;
  Tokens input_room;
  Tokens inner_room;
  Matrix pre;
  Matrix inner;
  Matrix outputs;
  size_t bytes;
};

class AdaptedLayer {
 public:
  AdaptedLayer(const AdaptedCall& call, const Scratch& scratch, const Gpu& gpu)
      : call_(call),
        gpu_(gpu),
        stream_(static_cast<cudaStream_t>(scratch.stream)),
        buffers_(scratch.allocate(Buffers(nullptr, call, up_weight_).bytes), call, up_weight_) {
    down_.has_plain_epilogue = !experts_.down_bias.present();
    gpu.family.configure_layer(buffers_.plan.table, up_, down_);
  }

  void run() const {
    make_plan();
    run_up();
    run_down();
    combine({.out = matrix_of(layer_.out),
             .rows = buffers_.outputs,
             .addend = matrix_of(layer_.options.addend),
             .inverse = buffers_.plan.inverse,
             .tokens = static_cast<int32_t>(tokens_),
             .top_k = layer_.routing.top_k,
             .channels = static_cast<int32_t>(layer_.out.shape[1])},
            stream_);
  }

 private:
  GemmShape shape_of(const PackedWeight& weight, const GemmTuning& forced) const {
    return {weight, operand_type(weight, layer_.x.dtype), rows_, tokens_, gpu_, forced};
  }

  /// A backward pass finds the kept rows by planning again, so they need the stable order.
  void make_plan() const {
    const bool routes = layer_.logits.present();
    const PlanJob job = {
        .ids = routes ? buffers_.ids : matrix_of(layer_.ids),
        .weights = routes ? buffers_.weights : matrix_of(layer_.weights),
        .route = routes ? route_params(layer_.logits, layer_.routing) : RouteParams{},
        .tokens = static_cast<int32_t>(tokens_),
        .top_k = layer_.routing.top_k,
        .experts = static_cast<int32_t>(up_.experts),
        .chunk_counts = buffers_.chunk_counts,
        .out = buffers_.plan};
    call_.pre.present() ? plan(job, stream_) : plan_layer(job, stream_);
  }

  /// With 8-bit compute, the rows are quantized into `room` first.
  Tokens operand(Tokens given, const TensorView& static_scales, const PackedWeight& weight,
                 const Tokens& room, bool release_early) const {
    if (room.rows.dtype == given.rows.dtype) return given;
    Input input = converted_input(given.rows, rows_, {}, matrix_of(static_scales), weight, room);
    input.convert.gather = given.gather;
    input.convert.row_limit = buffers_.plan.packed_rows;
    if (static_scales.present()) input.convert.row_expert = buffers_.plan.packed_expert;
    convert_rows(input.convert, release_early, stream_);
    return input.tokens;
  }

  void update(LowRankJob job) const {
    job.row_experts = buffers_.plan.packed_expert;
    job.row_limit = buffers_.plan.packed_rows;
    job.rows = rows_;
    job.experts = up_.experts;
    job.follows_gemm = true;
    low_rank(job, gpu_, stream_);
  }

  void run_up() const {
    const Tokens x = {
        .rows = matrix_of(layer_.x), .row_count = tokens_, .gather = buffers_.plan.packed_token};
    const float* weights = experts_.weights_on_input ? buffers_.plan.packed_weight : nullptr;
    gpu_.family.run_gemm(
        {.name = "up",
         .shape = up_,
         .tokens = operand(x, experts_.up_static_scales, up_weight_, buffers_.input_room, false),
         .table = buffers_.plan.table,
         .epilogue = {.out = buffers_.pre,
                      .route_weights = weights,
                      .bias = matrix_of(experts_.up_bias)},
         .out_is_padded = true},
        stream_);
    update({.target = buffers_.pre,
            .thin = matrix_of(call_.up_thin),
            .source = x.rows,
            .gather = x.gather,
            .factors = call_.up,
            .row_weights = weights,
            .outputs = up_weight_.spec.out_features,
            .inner = buffers_.inner,
            .activation = experts_.activation,
            .gated = experts_.up.gated,
            .kept = call_.pre.present()});
  }

  void run_down() const {
    const Tokens inner = {.rows = buffers_.inner, .row_count = rows_};
    const float* weights = experts_.weights_on_input ? nullptr : buffers_.plan.packed_weight;
    gpu_.family.run_gemm(
        {.name = "down",
         .shape = down_,
         .tokens =
             operand(inner, experts_.down_static_scales, experts_.down, buffers_.inner_room, true),
         .table = buffers_.plan.table,
         .index = 1,
         .load_weights_early = true,
         .epilogue = {.out = buffers_.outputs,
                      .weight_last = weights != nullptr && experts_.down_bias.present(),
                      .route_weights = weights,
                      .bias = matrix_of(experts_.down_bias)},
         .out_is_padded = true},
        stream_);
    if (!call_.down.present()) return;
    update({.target = buffers_.outputs,
            .thin = matrix_of(call_.down_thin),
            .source = buffers_.inner,
            .factors = call_.down,
            .row_weights = weights,
            .outputs = layer_.out.shape[1]});
  }

  const AdaptedCall& call_;
  const Gpu& gpu_;
  cudaStream_t stream_;
  const LayerCall& layer_ = call_.layer;
  const Experts& experts_ = layer_.experts;
  int64_t tokens_ = layer_.x.shape[0];
  int64_t rows_ = tokens_ * layer_.routing.top_k;
  PackedWeight up_weight_ = gate_order.as_ungated(experts_.up);
  GemmShape up_ = shape_of(up_weight_, tuning().up);
  GemmShape down_ = shape_of(experts_.down, tuning().down);
  Buffers buffers_;
};

}  // namespace

void adapted_experts(const AdaptedCall& call, const Scratch& scratch, const Gpu& gpu) {
  AdaptedLayer(call, scratch, gpu).run();
}

}  // namespace turnout::cuda
