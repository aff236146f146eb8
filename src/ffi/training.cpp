// The calls of core/training.h, for python/turnout/_training. Each starts with the tensor that
// names its device, the allocator's hook and the thread count. Shapes and types are checked here;
// the values of a plan's arrays are trusted.
#include "core/training.h"

#include <string>

#include "api/checks.h"
#include "api/dispatch.h"
#include "core/limits.h"
#include "ffi/bind.h"

namespace turnout::ffi {
namespace {

class TrainingCall {
 public:
  explicit TrainingCall(Reader& read)
      : out(read.tensor("out")), backend(backend_for(out.device)), check("out", out.device) {
    Allocator& allocator = read.allocator(out.device);
    const Resources resources = read.resources(out.device);
    const auto allocate = [&allocator](size_t bytes) {
      auto* start =
          static_cast<std::byte*>(allocator.allocate(bytes + workspace_alignment, "workspace"));
      return start + -reinterpret_cast<uintptr_t>(start) % workspace_alignment;
    };
    scratch = {allocate, out.device, resources.stream, resources.threads};
  }

  /// The type of the rows between two steps, for inputs of `type`.
  DType between(DType type) const {
    if (!runs_gpu_kernels(out.device)) return DType::float32;
    return type == DType::float16 ? type : DType::bfloat16;
  }

  /// What may be read beside rows of `type`.
  TypeSet beside(DType type) const {
    return runs_gpu_kernels(out.device) ? TypeSet{between(type)} : float_types;
  }

  void rows(const char* name, const TensorView& rows, TypeSet types, int64_t count,
            int64_t columns) {
    check.input(name, rows, {types, {count, columns}, "[rows, columns]"});
    check_padded(name, rows, 0);
  }

  void optional_rows(const char* name, const TensorView& given, TypeSet types, int64_t count,
                     int64_t columns) {
    if (given.present()) rows(name, given, types, count, columns);
  }

  void vector(const char* name, const TensorView& vector, DType type, int64_t size) {
    check.input(name, vector, {{type}, {size}, "[entries]"});
    if (!has_no_gaps(vector)) fail(name, " has gaps; pass a contiguous tensor");
  }

  void gathered(const GatheredRows& given, DType type, int64_t count, int64_t columns) {
    const bool gathers = given.gather.present();
    rows("rows", given.values, beside(type), gathers ? any_size : count, columns);
    if (gathers) vector("gather", given.gather, DType::int32, count);
  }

  /// Returns the rank.
  int64_t factors(const Factors& given, DType type, int64_t experts, int64_t outputs,
                  int64_t inputs) {
    check.input("a", given.a, {beside(type), {experts, any_size, inputs}, "[experts, rank, in]"});
    const int64_t rank = given.a.shape[1];
    check_rank(rank);
    check_padded("a", given.a, 1);
    check.input("b", given.b, {beside(type), {experts, outputs, rank}, "[experts, out, rank]"});
    const bool reads_b =
        !runs_gpu_kernels(out.device) || (has_no_gaps(given.b) && is_aligned(given.b));
    if (!reads_b || given.a.strides[0] != rank * given.a.strides[1]) {
      fail("a or b has gaps or is not aligned; copy it");
    }
    return rank;
  }

  static void check_rank(int64_t rank) {
    check_range("the rank", rank, 1, largest_rank, ", so use a lower one");
    if (rank % rank_padding != 0) fail("the rank is ", rank, "; pad it to ", rank_padding);
  }

  const TensorView out;
  const Backend& backend;
  const TrainingBackend& training = backend.training();
  CallCheck check;
  Scratch scratch;

 private:
  static bool is_aligned(const TensorView& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0;
  }

  static void check_padded(const char* name, const TensorView& rows, int axis) {
    const int64_t stride = rows.strides[axis];
    const int64_t columns = rows.shape[axis + 1];
    // DLPack may give any stride to an axis of one element.
    const bool has_room = rows.shape[axis] <= 1 || (stride % row_padding == 0 && stride >= columns);
    if (!has_room || (columns > 1 && rows.strides[axis + 1] != 1) || !is_aligned(rows)) {
      fail(name, " has strides ", strides_of(rows), "; align its rows, and pad them to ",
           row_padding, " elements");
    }
  }
};

GatheredRows read_gathered(Reader& read) { return {read.tensor("rows"), read.tensor("gather")}; }
Factors read_factors(Reader& read) { return {read.tensor("a"), read.tensor("b")}; }

/// Checked as it is packed, and returned as one projection.
PackedWeight read_ungated(Reader& read, TrainingCall& call) {
  const PackedWeight weight = read.packed();
  check_packed("weight", weight);
  check_packed_data(call.check, "weight", weight);
  if (weight.gated && weight.in_place.present)
    fail("weight is gated and read in place; pass it as one projection");
  return call.training.gate_order().as_ungated(weight);
}

/// `linear` or `grouped_linear` of the rows that a gated weight has, or the GEMM of a router.
void run_linear(Reader& read, bool is_router) {
  TrainingCall call(read);
  const LinearCall linear = {
      .out = call.out,
      .x = read.tensor("x"),
      .weight = read_ungated(read, call),
      .offsets = read.tensor("offsets"),
      .options = {.bias = read.tensor("bias"), .static_scales = read.tensor("static_scales")}};
  const WeightSpec& spec = linear.weight.spec;
  CallCheck& check = call.check;
  check_x(check, linear.x, {}, linear.weight);
  const int64_t rows = linear.x.shape[0];
  check_range("the number of rows in x", rows, 0, limits::routes, ", so split the batch");
  check.output("out", call.out,
               {is_router ? TypeSet{DType::float32} : float_types,
                {rows, spec.out_features},
                "[rows, outputs]"});
  if (!is_router) refuse_float32_on_gpu("weight", linear.weight);
  if (spec.experts > 1 || linear.offsets.present())
    call.vector("offsets", linear.offsets, DType::int32, spec.experts + 1);
  check.optional_input("bias", linear.options.bias,
                       {float_types, {spec.experts, spec.out_features}, "[experts, outputs]"});
  check_static_scales(check, "static_scales", linear.options.static_scales, linear.weight);
  if (rows == 0) return;
  if (is_router) return call.training.router(linear, call.scratch);
  call.backend.linear(
      linear, call.scratch.resources(call.backend.linear_workspace_bytes(linear.x, linear.weight)));
}

/// Completes the routing of `layer`, whose x has been checked.
void check_adapted_routes(CallCheck& check, LayerCall& layer) {
  const int64_t tokens = layer.x.shape[0];
  const int64_t experts = layer.experts.up.spec.experts;
  if (layer.logits.present()) {
    check.input("logits", layer.logits, {float_types, {tokens, experts}, "[tokens, experts]"});
    layer.routing = check_routing(check, experts, layer.routing);
    return check_routes(tokens, layer.routing.top_k);
  }
  check.input("ids", layer.ids, {index_types, {tokens, any_size}, "[tokens, top_k]"});
  const int64_t top_k = layer.ids.shape[1];
  check_range("the number of ids for a token", top_k, 1, limits::top_k);
  check_routes(tokens, top_k);
  check.input("weights", layer.weights, {float_types, {tokens, top_k}, "[tokens, top_k]"});
  layer.routing = {.top_k = static_cast<int32_t>(top_k), .group_score = GroupScore::best};
}

}  // namespace

/// The run of its GateOrder, whether the gate is first, and whether rows between steps are float32.
TURNOUT_BIND(std::string, training_layout) {
  const Device device = read.device();
  const GateOrder order = backend_for(device).training().gate_order();
  return std::to_string(order.run) + (order.gate_first ? " 1" : " 0") +
         (runs_gpu_kernels(device) ? " 0" : " 1");
}

TURNOUT_BIND(void, ungated_linear) { run_linear(read, false); }

TURNOUT_BIND(void, router_logits) { run_linear(read, true); }

TURNOUT_BIND(void, transposed_linear) {
  TrainingCall call(read);
  const TransposedCall product = {call.out, read_gathered(read), read_ungated(read, call),
                                  read.tensor("offsets"), read.integer("scratch_bytes")};
  const WeightSpec& spec = product.weight.spec;
  if (product.weight.in_place.present) fail("weight is read in place; multiply by its transpose");
  const DType type = product.rows.values.dtype;
  call.rows("out", call.out, {call.between(type)}, any_size, spec.in_features);
  check_range("the number of rows", call.out.shape[0], 0, limits::routes, ", so split the batch");
  call.gathered(product.rows, type, call.out.shape[0], spec.out_features);
  check_activation_type("rows", type, product.weight);
  if (spec.experts > 1 || product.offsets.present())
    call.vector("offsets", product.offsets, DType::int32, spec.experts + 1);
  if (call.out.shape[0] != 0) call.training.transposed_linear(product, call.scratch);
}

TURNOUT_BIND(void, low_rank) {
  TrainingCall call(read);
  const LowRankCall update = {
      call.out,           read.tensor("thin"),    read_gathered(read),
      read_factors(read), read.tensor("offsets"), read.tensor("row_experts")};
  const DType type = call.between(call.out.dtype);
  call.rows("out", call.out, {type}, any_size, any_size);
  const int64_t rows = call.out.shape[0];
  call.vector("offsets", update.offsets, DType::int32, any_size);
  call.gathered(update.rows, type, rows, any_size);
  const int64_t rank = call.factors(update.factors, type, update.offsets.shape[0] - 1,
                                    call.out.shape[1], update.rows.values.shape[1]);
  call.rows("thin", update.thin, {type}, rows, rank);
  call.vector("row_experts", update.row_experts, DType::int32, rows);
  if (rows != 0) call.training.low_rank(update, call.scratch);
}

TURNOUT_BIND(void, outer) {
  TrainingCall call(read);
  const OuterCall sum = {call.out, read.tensor("thin"), read_gathered(read),
                         read.tensor("offsets")};
  const DType type = call.between(sum.thin.dtype);
  call.rows("thin", sum.thin, {type}, any_size, any_size);
  TrainingCall::check_rank(sum.thin.shape[1]);
  call.vector("offsets", sum.offsets, DType::int32, any_size);
  call.rows("out", call.out, {DType::float32}, (sum.offsets.shape[0] - 1) * sum.thin.shape[1],
            any_size);
  call.gathered(sum.rows, type, sum.thin.shape[0], call.out.shape[1]);
  call.training.outer(sum, call.scratch);
}

TURNOUT_BIND(void, activation_gradient) {
  TrainingCall call(read);
  ActivationGradientCall step = {call.out,
                                 read.tensor("weighted_inner"),
                                 read.tensor("weight_gradient"),
                                 read.tensor("pre"),
                                 read.tensor("inner_gradient"),
                                 read.tensor("row_weights"),
                                 read.tensor("offsets")};
  step.gated = read.integer("gated") != 0;
  read.settings();
  step.activation = read.activation();
  const DType type = call.between(call.out.dtype);
  call.rows("inner_gradient", step.inner_gradient, {type}, any_size, any_size);
  const int64_t rows = step.inner_gradient.shape[0];
  const int64_t channels = step.inner_gradient.shape[1];
  const PackedWeight up = {.spec = {.out_features = channels}, .gated = step.gated};
  const int64_t columns = call.training.gate_order().as_ungated(up).spec.out_features;
  call.rows("out", call.out, {type}, rows, columns);
  call.rows("pre", step.pre, {type}, rows, columns);
  call.optional_rows("weighted_inner", step.weighted_inner, {type}, rows, channels);
  call.vector("weight_gradient", step.weight_gradient, DType::float32, rows);
  call.vector("row_weights", step.row_weights, DType::float32, rows);
  call.vector("offsets", step.offsets, DType::int32, any_size);
  if (rows != 0) call.training.activation_gradient(step, call.scratch);
}

TURNOUT_BIND(void, sum_routes) {
  TrainingCall call(read);
  const SumCall sum = {call.out, read.tensor("rows"), read.tensor("inverse")};
  call.check.input("inverse", sum.inverse,
                   {{DType::int32}, {any_size, any_size}, "[tokens, top_k]"});
  if (!has_no_gaps(sum.inverse)) fail("inverse has gaps; pass a contiguous tensor");
  const int64_t tokens = sum.inverse.shape[0];
  check_routes(tokens, sum.inverse.shape[1]);
  const DType type = call.between(sum.rows.dtype);
  call.rows("rows", sum.rows, {type}, tokens * sum.inverse.shape[1], any_size);
  call.check.output("out", call.out,
                    {call.beside(type), {tokens, sum.rows.shape[1]}, "[tokens, hidden]"});
  if (tokens != 0) call.training.sum_routes(sum, call.scratch);
}

/// The experts come without biases for up and gate: `up_bias` is in the order of both.
TURNOUT_BIND(void, adapted_experts) {
  TrainingCall call(read);
  AdaptedCall adapted = {.layer = {.out = call.out,
                                   .x = read.tensor("x"),
                                   .ids = read.tensor("ids"),
                                   .weights = read.tensor("weights"),
                                   .logits = read.tensor("logits"),
                                   .options = {.addend = read.tensor("addend")}},
                         .up = read_factors(read),
                         .down = read_factors(read),
                         .pre = read.tensor("pre"),
                         .up_thin = read.tensor("up_thin"),
                         .down_thin = read.tensor("down_thin")};
  LayerCall& layer = adapted.layer;
  const TensorView up_bias = read.tensor("up_bias");
  read.settings();
  const Layer parts = read.layer();
  const Experts& experts = parts.experts;
  CallCheck& check = call.check;
  check_experts(check, experts);
  check_packed_data(check, "up", experts.up);
  check_packed_data(check, "down", experts.down);
  if (experts.up.in_place.present || experts.down.in_place.present)
    fail("the experts are read in place; prepack them");
  const WeightSpec up = call.training.gate_order().as_ungated(experts.up).spec;
  check.optional_input("up_bias", up_bias,
                       {float_types, {up.experts, up.out_features}, "[experts, outputs]"});
  layer.routing = parts.routing;
  layer.experts = experts;
  layer.experts.up_bias = up_bias;

  const DType type = layer.x.dtype;
  check_activation_type("x", type, experts.up);
  check_activation_type("x", type, experts.down);
  call.rows("x", layer.x, {type}, any_size, up.in_features);
  const int64_t tokens = layer.x.shape[0];
  check.output("out", call.out, {{type}, {tokens, up.in_features}, "[tokens, hidden]"});
  check.optional_input("addend", layer.options.addend,
                       {float_types, {tokens, up.in_features}, "[tokens, hidden]"});
  check_adapted_routes(check, layer);
  const int64_t rows = tokens * layer.routing.top_k;
  const TypeSet between = {call.between(type)};
  call.optional_rows("pre", adapted.pre, between, rows, up.out_features);
  const auto check_factors = [&](const Factors& factors, const TensorView& thin,
                                 const WeightSpec& spec) {
    if (!factors.present()) return;
    call.optional_rows(
        "thin", thin, between, rows,
        call.factors(factors, type, spec.experts, spec.out_features, spec.in_features));
  };
  check_factors(adapted.up, adapted.up_thin, up);
  check_factors(adapted.down, adapted.down_thin, experts.down.spec);
  if (tokens != 0) call.training.adapted_experts(adapted, call.scratch);
}

}  // namespace turnout::ffi
