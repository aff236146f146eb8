// The launches of one MoE layer: the router, and then the decode kernel alone, or plan, up GEMM,
// down GEMM and combine.
#include <algorithm>
#include <utility>

#include "core/formats.h"
#include "core/limits.h"
#include "core/tuning.h"
#include "cuda/activations/combine.h"
#include "cuda/activations/input.h"
#include "cuda/activations/rescale_rows.h"
#include "cuda/common/runtime.h"
#include "cuda/decode/launch.h"
#include "cuda/operations.h"
#include "cuda/router.h"
#include "cuda/routing/plan.h"

namespace turnout::cuda {
namespace {

bool has_fp8_blocks(const PackedWeight& weight) {
  return activation_quantization(weight).group == fp8_block_size;
}

struct Buffers {
  Matrix ids;
  Matrix weights;
  int32_t* chunk_counts = nullptr;
  PlanArrays plan;
  Matrix inner;
  Tokens inner_room;
  Tokens input_room;  ///< Dead once the up GEMM ends, so it shares memory with `outputs`.
  Tokens token_room;  ///< For codes in blocks, which a HandOver needs apart from `outputs`.
  Matrix outputs;
  int64_t* row_offsets = nullptr;  ///< In place of `outputs`, for an inbox.
  size_t bytes = 0;

  Buffers(void* base, const Experts& experts, int64_t tokens, int64_t slots, DType dtype,
          bool is_inbox = false) {
    const int64_t rows = tokens * slots;
    const WeightSpec& down = experts.down.spec;
    const int64_t most_experts = down.experts + 1;  // With a shared one.
    WorkspaceCutter workspace(base);
    ids = {workspace.take<int32_t>(rows), DType::int32, slots, 1};
    weights = {workspace.take<float>(rows), DType::float32, slots, 1};
    chunk_counts = workspace.take<int32_t>(chunk_count_entries(tokens, most_experts));
    plan.packed_token = workspace.take<int32_t>(rows);
    plan.packed_expert = workspace.take<int32_t>(rows);
    plan.inverse = workspace.take<int32_t>(rows);
    plan.packed_weight = workspace.take<float>(rows);
    plan.packed_rows = workspace.take<int32_t>(1);
    plan.table = {workspace.take<RowTile>(most_row_tiles(rows, most_experts, 8) + 1),
                  workspace.take<TileCounters>(1)};
    inner = take_rows(workspace, inner_type(experts.down, dtype), rows, down.in_features);
    const DType down_type = operand_type(experts.down, dtype);
    inner_room =
        take_tokens(workspace, experts.down, down_type, down_type == inner.dtype ? 0 : rows);
    if (is_inbox) row_offsets = workspace.take<int64_t>(rows);
    const DType up_type = operand_type(experts.up, dtype);
    if (!is_inbox && has_fp8_blocks(experts.up))
      token_room = take_tokens(workspace, experts.up, up_type, tokens);
    WorkspaceCutter early = workspace;
    input_room =
        take_tokens(early, experts.up, up_type,
                    is_inbox && !quantizes_by_route(experts) ? tokens : std::max(rows, tokens));
    if (!is_inbox) outputs = take_rows(workspace, dtype, rows, down.out_features);
    bytes = std::max(early.used_bytes(), workspace.used_bytes());
  }
};

class Layer {
 public:
  Layer(const FusedCall& call, const Resources& resources, const Gpu& gpu)
      : family_(gpu.family),
        call_(call),
        experts_(call.experts),
        stream_(static_cast<cudaStream_t>(resources.stream)),
        tokens_(call.x.shape[0]),
        rows_(tokens_ * call.slots()),
        buffers_(resources.workspace, experts_, tokens_, call.slots(), call.out.dtype, is_inbox()),
        up_(shape_of(experts_.up, call.shared_up(), gpu, tuning().up)),
        down_(shape_of(experts_.down, call.shared_down(), gpu, tuning().down)) {
    up_.has_plain_epilogue = experts_.up.gated && experts_.activation == Activation{} &&
                             !experts_.up_bias.present() && !experts_.gate_bias.present() &&
                             buffers_.inner.dtype == DType::bfloat16;
    if (call.is_dense) {
      buffers_.plan = {.packed_weight = static_cast<float*>(buffers_.weights.data)};
      if (call.routing.scoring == Scoring::softmax) buffers_.plan.packed_weight = nullptr;
    }
    if (call.is_dense || is_inbox()) buffers_.outputs = matrix_of(call.out);
    down_.has_row_offsets = is_inbox();
    down_.has_plain_epilogue = !experts_.down_bias.present();
    config_ = family_.configure_layer(buffers_.plan.table, up_, down_);
    if (is_inbox()) config_.packs_input = false;  // It would take room for every route.
  }

  void run() const {
    const Tokens tokens = call_.is_dense ? weigh_and_prepare() : plan_and_prepare();
    const Input inner = up_converts() ? Input{.tokens = buffers_.inner_room}
                                      : prepare_input(buffers_.inner, rows_, {},
                                                      matrix_of(experts_.down_static_scales),
                                                      experts_.down, buffers_.inner_room);
    // Both GEMMs then run at once, so the down GEMM must not write what the up GEMM reads.
    const bool hands_over = !call_.is_dense && !is_inbox() && !is_float16() &&
                            inner.convert.conversion == Conversion::none &&
                            tokens.rows.data != buffers_.input_room.rows.data;
    const HandOver hand_over = hands_over ? config_.hand_over : HandOver{};
    run_up(tokens, hand_over);
    run_down(inner, hand_over);
    if (call_.is_dense || is_inbox()) return;
    combine({.out = matrix_of(call_.out),
             .rows = buffers_.outputs,
             .addend = matrix_of(call_.options.addend),
             .inverse = buffers_.plan.inverse,
             .tokens = static_cast<int32_t>(tokens_),
             .top_k = call_.slots(),
             .channels = static_cast<int32_t>(experts_.down.spec.out_features)},
            stream_);
  }

 private:
  bool is_inbox() const { return call_.senders.control != nullptr; }

  bool is_float16() const {
    return up_.operand == DType::float16 && buffers_.inner.dtype == DType::float32 &&
           down_.operand == DType::float16;
  }

  /// Whether the up GEMM writes the rows as the down GEMM reads them.
  bool up_converts() const { return config_.up_quantizes || is_float16(); }

  GemmShape shape_of(const PackedWeight& weight, const PackedWeight* shared, const Gpu& gpu,
                     const GemmTuning& forced) const {
    const int64_t rows = tokens_ * call_.routing.top_k;
    return {.weight = weight,
            .operand = operand_type(weight, call_.out.dtype),
            .rows = rows,
            .tokens = tokens_,
            .gpu = gpu,
            .forced = forced,
            .shared = shared,
            .expected_rows = is_inbox() ? call_.expected_rows : rows};
  }

  void convert_packed_rows(ConvertParams params, bool release_early) const {
    params.row_limit = buffers_.plan.packed_rows;
    if (params.static_scales.present()) params.row_expert = buffers_.plan.packed_expert;
    convert_rows(params, release_early, stream_);
  }

  Tokens weigh_and_prepare() const {
    if (buffers_.plan.packed_weight != nullptr)
      route(buffers_.ids, buffers_.weights, call_.route(), tokens_, stream_);
    const Input input =
        prepare_input(matrix_of(call_.x), tokens_, {}, {}, experts_.up, buffers_.input_room);
    convert_rows(input.convert, false, stream_);
    return input.tokens;
  }

  /// Memory idles while the plan is made. If most experts will get a row, but so few that their
  /// weights bound the time, it can already fetch some. Spreading the pieces over all experts keeps
  /// memory busy through the whole GEMM.
  Prefetch up_prefetch() const {
    const int64_t l2_share = int64_t{up_.gpu.l2_bytes} * 16 / 25;
    const int64_t bytes = up_.experts * up_.layout.expert_bytes;
    const int64_t pieces = std::min(bytes, l2_share) / Prefetch::piece_bytes;
    if (up_.expected_rows < up_.experts || up_.expected_rows > 48 * up_.experts ||
        experts_.up.in_place.present || call_.options.expert_map.present() || pieces == 0 ||
        !up_.gpu.has_tma()) {
      return {};
    }
    return {static_cast<const uint8_t*>(experts_.up.data), bytes / pieces / 128 * 128,
            static_cast<int32_t>(pieces)};
  }

  Tokens plan_and_prepare() const {
    const Matrix x = matrix_of(call_.x);
    const bool by_route =
        (config_.packs_input || quantizes_by_route(experts_)) && !call_.options.x_scales.present();
    const Matrix static_scales = matrix_of(experts_.up_static_scales);
    const Tokens& room =
        buffers_.token_room.rows.present() ? buffers_.token_room : buffers_.input_room;
    Input input =
        by_route ? converted_input(x, rows_, {}, static_scales, experts_.up, buffers_.input_room)
                 : prepare_input(x, tokens_, matrix_of(call_.options.x_scales), static_scales,
                                 experts_.up, room);
    if (!by_route && input.convert.conversion == Conversion::block_scale) {
      // Store each token's scales together, so that a gather finds the next one in L1.
      Matrix& scales = input.convert.scales;
      const int64_t each = activation_quantization(experts_.up).scales_per_row(call_.x.shape[1]);
      scales = input.tokens.scales = {scales.data, scales.dtype, each, 1};
    }
    const bool routes = call_.logits.present();
    Senders senders = call_.senders;
    senders.row_offsets = buffers_.row_offsets;
    plan_layer({.ids = routes ? buffers_.ids : matrix_of(call_.ids),
                .weights = routes ? buffers_.weights : matrix_of(call_.weights),
                .route = call_.route(),
                .expert_map = matrix_of(call_.options.expert_map),
                .expert_map_size = call_.options.expert_map.shape[0],
                .tokens = static_cast<int32_t>(tokens_),
                .top_k = call_.slots(),
                .experts = call_.all_experts(),
                .chunk_counts = buffers_.chunk_counts,
                .out = buffers_.plan,
                .convert = by_route ? ConvertParams{} : input.convert,
                .prefetch = up_prefetch(),
                .senders = senders},
               stream_);
    if (by_route) {
      input.convert.gather = buffers_.plan.packed_token;
      convert_packed_rows(input.convert, false);
    } else {
      input.tokens.gather = buffers_.plan.packed_token;
    }
    return input.tokens;
  }

  void run_up(const Tokens& tokens, HandOver hand_over) const {
    family_.run_gemm(
        {.name = "up",
         .shape = up_,
         .tokens = tokens,
         .table = buffers_.plan.table,
         .hand_over = hand_over,
         .epilogue = {.out = up_converts() ? buffers_.inner_room.rows : buffers_.inner,
                      .out_scales = up_converts() ? buffers_.inner_room.scales : Matrix{},
                      .overflows = is_float16() ? buffers_.inner : Matrix{},
                      .activated = true,
                      .route_weights =
                          experts_.weights_on_input ? buffers_.plan.packed_weight : nullptr,
                      .bias = matrix_of(experts_.up_bias),
                      .gate_bias = matrix_of(experts_.gate_bias),
                      .activation = experts_.activation},
         .out_is_padded = true},
        stream_);
  }

  void run_down(const Input& input, HandOver hand_over) const {
    // Before its own wait, the down GEMM reads only its weights and the plan.
    convert_packed_rows(input.convert, true);
    if (is_float16()) {
      rescale_rows({.rows = input.tokens.rows,
                    .overflows = buffers_.inner,
                    .scales = input.tokens.scales,
                    .row_count = static_cast<int32_t>(rows_),
                    .columns = static_cast<int32_t>(experts_.down.spec.in_features)},
                   stream_);
    }
    const bool weighs = !experts_.weights_on_input;
    family_.run_gemm({.name = "down",
                      .shape = down_,
                      .tokens = input.tokens,
                      .table = buffers_.plan.table,
                      .index = 1,
                      .load_weights_early = true,
                      .hand_over = hand_over,
                      .epilogue = {.out = buffers_.outputs,
                                   .row_offsets = buffers_.row_offsets,
                                   // Without a bias, the weight can join the token's scale.
                                   .weight_last = weighs && experts_.down_bias.present(),
                                   .route_weights = weighs ? buffers_.plan.packed_weight : nullptr,
                                   .bias = matrix_of(experts_.down_bias)},
                      .out_is_padded = true},
                     stream_);
  }

  const KernelFamily& family_;
  const FusedCall& call_;
  const Experts& experts_;
  cudaStream_t stream_;
  int64_t tokens_;
  int64_t rows_;
  Buffers buffers_;
  GemmShape up_;
  GemmShape down_;
  LayerConfig config_ = {};
};

void run_experts(const FusedCall& call, const Resources& resources, const Gpu& gpu) {
  if (!try_decode(call, resources, gpu)) Layer(call, resources, gpu).run();
}

/// Returns whether the last launch was the router's own kernel.
bool write_logits(const WholeLayerCall& call, const Gpu& gpu) {
  const Branch* const branches[] = {&call.routed, call.shared ? &*call.shared : nullptr};
  const LinearCall* small[2] = {};
  for (int i = 0; i < 2; ++i) {
    if (branches[i] == nullptr) continue;
    const std::optional<LinearCall>& router = branches[i]->router;
    if (!router) continue;
    const bool differs =
        small[0] != nullptr && small[0]->weight.spec.format != router->weight.spec.format;
    if (suits_router_kernel(*router, gpu) && !differs) {
      small[i] = &*router;
    } else {
      linear(*router, branches[i]->router_resources, gpu, splits_inputs(router->weight));
    }
  }
  if (small[0] == nullptr && small[1] == nullptr) return false;
  run_routers(small[0], small[1], matrix_of(call.routed.experts.x), gpu,
              static_cast<cudaStream_t>(call.routed.router_resources.stream));
  return true;
}

bool have_one_layout(const PackedWeight& routed, const PackedWeight& shared) {
  WeightSpec spec = shared.spec;
  spec.experts = routed.spec.experts;
  return spec == routed.spec && shared.compute == routed.compute && shared.gated == routed.gated &&
         !shared.in_place.present && !routed.in_place.present;
}

/// The kernels find biases and static scales by a routed expert's index.
bool has_only_weights(const Experts& experts) {
  return !experts.up_bias.present() && !experts.gate_bias.present() &&
         !experts.down_bias.present() && !experts.up_static_scales.present() &&
         !experts.down_static_scales.present();
}

bool are_alike(const Experts& routed, const Experts& shared) {
  return have_one_layout(routed.up, shared.up) && have_one_layout(routed.down, shared.down) &&
         has_only_weights(routed) && has_only_weights(shared) &&
         shared.activation == routed.activation &&
         shared.weights_on_input == routed.weights_on_input;
}

/// Runs the shared expert in the routed ones' launches, if it can. Its bits are the same either
/// way.
bool try_together(FusedCall call, const Branch& shared, const Resources& resources,
                  const Gpu& gpu) {
  call.shared = &shared.experts.experts;
  call.shared_is_alike = are_alike(call.experts, *call.shared);
  call.options.addend = {};
  if (shared.router) call.gate_logits = static_cast<const float*>(shared.router->out.data);
  if (!call.logits.present()) return false;
  if (try_decode(call, resources, gpu)) return true;
  const int64_t tokens = call.x.shape[0];
  if (!call.shared_is_alike || tokens * call.slots() > limits::routes ||
      Buffers(nullptr, call.experts, tokens, call.slots(), call.out.dtype).bytes >
          resources.workspace_bytes) {
    return false;
  }
  Layer(call, resources, gpu).run();
  return true;
}

}  // namespace

size_t layer_workspace_bytes(const Experts& experts, int64_t tokens, int64_t slots, DType dtype) {
  return std::max(Buffers(nullptr, experts, tokens, slots, dtype).bytes,
                  decode_workspace_bytes(experts, tokens, slots, dtype));
}

size_t inbox_workspace_bytes(const Experts& experts, int64_t tokens, int64_t slots, DType dtype) {
  return Buffers(nullptr, experts, tokens, slots, dtype, true).bytes;
}

void run_inbox(const FusedCall& call, const Resources& resources, const Gpu& gpu) {
  Layer(call, resources, gpu).run();
}

void layer(const WholeLayerCall& call, const Gpu& gpu) {
  FusedCall routed = {call.routed.experts};
  routed.follows_router = write_logits(call, gpu);
  if (call.shared) {
    if (try_together(routed, *call.shared, call.routed.experts_resources, gpu)) return;
    FusedCall shared = {call.shared->experts};
    shared.follows_router = std::exchange(routed.follows_router, false);
    shared.is_dense =
        has_only_weights(shared.experts) && can_stage(matrix_of(shared.out), shared.out.shape[1]);
    run_experts(shared, call.shared->experts_resources, gpu);
  }
  run_experts(routed, call.routed.experts_resources, gpu);
}

}  // namespace turnout::cuda
