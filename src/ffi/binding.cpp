// The functions that Python calls. Each reads its arguments in order and makes one call of the API.
#include <sstream>
#include <string>
#include <utility>

#include "api/checks.h"
#include "api/dispatch.h"
#include "api/layer.h"
#include "core/formats.h"
#include "core/report.h"
#include "core/step.h"
#include "core/tuning.h"
#include "ffi/bind.h"
#include "turnout/info.h"
#include "turnout/linear.h"
#include "turnout/plan.h"

namespace turnout::ffi {

TURNOUT_BIND(std::string, describe) { return turnout::describe(read.device()); }

TURNOUT_BIND(bool, has_fp8) {
  const turnout::Device device = read.device();
  return turnout::backend_for(device).has_fp8(device);
}

TURNOUT_BIND(bool, built_with_cuda) { return turnout::built_with_cuda(); }

/// Returns the text that it replaces.
TURNOUT_BIND(std::string, set_tuning) {
  thread_local std::string current;
  const std::string_view text = read.text("tuning");
  turnout::set_tuning(text);
  return std::exchange(current, std::string(text));
}

/// The rows of core/formats.h as a Python literal, for `Format.from_row` in _weights/formats.py.
TURNOUT_BIND(std::string, format_table) {
  std::ostringstream text;
  text << '[';
  for (int number = 0; number < format_count; ++number) {
    const Format format{number};
    const FormatInfo row = format_info(format);
    text << "{'name': '" << format << "', 'number': " << number << ", 'code': '" << row.code
         << "', 'code_bits': " << row.code_bits << ", 'code_type': '" << row.code_type
         << "', 'scale': '" << row.scale << "', 'scale_type': '" << scale_type_of({format})
         << "', 'group_sizes': " << row.group_sizes << ", 'block_inputs': " << row.block_inputs
         << ", 'block_outputs': " << row.block_outputs << ", 'default_zero': " << row.default_zero
         << ", 'has_zero_point': " << (row.offset == OffsetKind::zero_point) << ", 'gguf_type': '"
         << (row.is_gguf() ? row.gguf.type : "") << "', 'block_bytes': " << row.gguf.bytes
         << ", 'float16_offsets': (";
    if (row.is_gguf() && row.gguf.scale == GgufScale::float16) text << row.gguf.scale_offset << ',';
    if (row.gguf.has_minimums()) text << row.gguf.minimum_offset << ',';
    text << ')' << ", 'has_global_scale': " << row.has_global_scale
         << ", 'runs_on_gpu': " << row.runs_on_gpu()
         << ", 'quantizes_per_tensor': " << row.quantizes_per_tensor() << ", 'computes': {";
    for (int index = 0; index < compute_count; ++index) {
      const Compute compute{index};
      if (!supports({format}, compute)) continue;
      const ActivationQuantization quantization = activation_quantization(format, compute);
      text << "'" << compute << "': {'number': " << index << ", 'group': " << quantization.group
           << ", 'needs_per_channel': " << ((row.per_channel_computes & compute_set(compute)) != 0)
           << ", 'takes_given_scales': " << takes_given_scales(compute)
           << ", 'takes_static_scales': " << quantization.takes_static_scales() << "},";
    }
    text << "}},";
  }
  return text.str() + ']';
}

TURNOUT_BIND(std::string, switch_report) {
  return turnout::switch_report(read.integer("open") != 0);
}

TURNOUT_BIND(void, check_spec) { turnout::check_spec("w", read.spec()); }

TURNOUT_BIND(void, quantize) {
  const WeightView quantized = read.weight_view(read.spec());
  const TensorView source = read.tensor("w");
  turnout::quantize(quantized, source, read.resources(source.device));
}

TURNOUT_BIND(size_t, packed_expert_bytes) {
  const std::string name(read.text("name"));
  PackedWeight weight = read.layout();
  weight.device = read.device();
  check_packed(name.c_str(), weight);
  return turnout::packed_expert_bytes(weight);
}

TURNOUT_BIND(void, place_experts) { turnout::place_experts(read.packed()); }

TURNOUT_BIND(void, prepack) {
  const PackedWeight packed = read.packed();
  const WeightView weight = read.weight_view(packed.spec);
  const WeightView gate = packed.gated ? read.weight_view(packed.gate_spec()) : WeightView{};
  turnout::prepack(packed, weight, packed.gated ? &gate : nullptr, read.resources(packed.device));
}

TURNOUT_BIND(void, unpack) {
  const PackedWeight packed = read.packed();
  const WeightView weight = read.weight_view(packed.spec);
  const WeightView gate = packed.gated ? read.weight_view(packed.gate_spec()) : WeightView{};
  turnout::unpack(weight, packed.gated ? &gate : nullptr, packed, read.resources(packed.device));
}

/// Has no public counterpart: it serves a model's embedding.
TURNOUT_BIND(void, look_up) {
  const TensorView out = read.tensor("out");
  const TensorView ids = read.tensor("ids");
  const PackedWeight table = read.packed();
  CallCheck check("the table", table.device);
  check_packed("the table", table);
  check_packed_data(check, "the table", table);
  if (!format_info(table.spec.format).is_gguf() || table.gated || table.spec.experts != 1)
    fail("the table is ", table.spec.format, "; it must be one matrix in one of GGUF's formats");
  check.input("ids", ids, {index_types, {any_size}, "[tokens]"});
  check_routes(ids.shape[0], 1);
  check.output("out", out,
               {float_types, {ids.shape[0], table.spec.in_features}, "[tokens, hidden]"});
  check.check_overlaps();
  const GpuBackend& backend = gpu_backend_for(table.device, "look_up");
  if (ids.shape[0] != 0) backend.look_up(out, ids, table, read.resources(table.device));
}

TURNOUT_BIND(void, check_route) {
  const TensorView logits = read.tensor("logits");
  CallCheck check("logits", logits.device);
  check_routing(check, logits, read.routing());
}

TURNOUT_BIND(void, route) {
  const TensorView ids = read.tensor("ids");
  const TensorView weights = read.tensor("weights");
  const TensorView logits = read.tensor("logits");
  const RouteOptions options = read.routing();
  turnout::route(ids, weights, logits, options, read.resources(logits.device));
}

TURNOUT_BIND(size_t, plan_workspace_bytes) {
  const TensorView ids = read.tensor("ids");
  const int64_t num_experts = read.integer("num_experts");
  CallCheck check("ids", ids.device);
  check_plan_input(check, ids, num_experts);
  return turnout::plan_workspace_bytes(ids.device, ids.shape[0] * ids.shape[1], num_experts);
}

TURNOUT_BIND(void, plan) {
  const Plan out = {read.tensor("counts"),       read.tensor("offsets"),
                    read.tensor("packed_token"), read.tensor("packed_expert"),
                    read.tensor("packed_slot"),  read.tensor("inverse")};
  const TensorView ids = read.tensor("ids");
  const int64_t num_experts = read.integer("num_experts");
  turnout::plan(out, ids, num_experts, read.resources_with_workspace(ids.device));
}

TURNOUT_BIND(size_t, linear_workspace_bytes) {
  const TensorView x = read.tensor("x");
  return turnout::linear_workspace_bytes(x, read.packed());
}

TURNOUT_BIND(void, linear) {
  const TensorView out = read.tensor("out");
  const TensorView x = read.tensor("x");
  read.allocator(x.device);
  const PackedWeight weight = read.packed();
  const TensorView offsets = read.tensor("offsets");
  const LinearOptions options = {read.tensor("bias"), read.tensor("x_scales"),
                                 read.tensor("static_scales")};
  const Resources resources = read.resources_with_workspace(x.device);
  offsets.present() ? grouped_linear(out, x, weight, offsets, options, resources)
                    : turnout::linear(out, x, weight, options, resources);
}

TURNOUT_BIND(void, int8_linear) {
  const TensorView out = read.tensor("out");
  const TensorView x = read.tensor("a");
  const PackedWeight weight = read.packed();
  const float alpha = read.number("alpha");
  turnout::int8_linear(out, x, weight, alpha, read.resources_with_workspace(x.device));
}

TURNOUT_BIND(void, check_experts) {
  read.settings();
  const Experts experts = read.experts();
  CallCheck check("up", experts.up.device);
  turnout::check_experts(check, experts);
}

TURNOUT_BIND(size_t, experts_workspace_bytes) {
  const int64_t tokens = read.integer("tokens");
  const int64_t top_k = read.integer("top_k");
  const auto dtype = read.choice<DType>("dtype");
  read.settings();
  return turnout::experts_workspace_bytes(read.experts(), tokens, top_k, dtype);
}

/// Every call of `Experts` and `MoE`. With None for `out`, it only checks the other arguments.
TURNOUT_BIND(void, layer) {
  const LayerInputs inputs = {.x = read.input_rows("x"),
                              .ids = read.rows("ids"),
                              .weights = read.rows("weights"),
                              .logits = read.rows("logits"),
                              .options = {.expert_map = read.tensor("expert_map"),
                                          .addend = read.rows("addend"),
                                          .x_scales = read.rows("x_scales")}};
  const TensorView out = read.output_rows("out");
  Allocator& allocator = read.allocator(inputs.x.device);
  const bool has_workspace = !read.next_is_none();
  const Resources given = read.resources_with_workspace(inputs.x.device);
  read.settings();
  const Layer parts = read.layer();
  CheckedLayer call(parts, inputs);
  if (!out.present()) return;
  const size_t bytes = call.check_output(out, has_workspace ? &given : nullptr);
  call.run({allocator.allocate(bytes, "workspace"), bytes, given.stream, given.threads});
}

TURNOUT_BIND(void, rms_norm) {
  const TensorView x = read.input_rows("x");
  const NormCall call = {read.output_rows("out"), x, read.tensor("weight"), read.number("epsilon"),
                         read.number("offset")};
  turnout::rms_norm(call, read.resources(x.device));
}

TURNOUT_BIND(void, attend) {
  const AttentionCall call = {.out = read.tensor("out"),
                              .heads = read.tensor("heads"),
                              .rotation = read.tensor("rotation"),
                              .keys = read.tensor("keys"),
                              .values = read.tensor("values"),
                              .mask = read.tensor("mask"),
                              .sinks = read.tensor("sinks"),
                              .first = read.integer("first"),
                              .position = read.integer("position"),
                              .scale = read.number("scale")};
  turnout::attend(call, read.resources(call.out.device));
}

}  // namespace turnout::ffi
