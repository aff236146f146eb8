#include "turnout/linear.h"

#include <cmath>

#include "api/checks.h"
#include "api/dispatch.h"
#include "core/formats.h"
#include "core/limits.h"

namespace turnout {
namespace {

void check_weight(const PackedWeight& weight) {
  check_packed("weight", weight);
  if (weight.gated) {
    fail("weight is gated, which only experts can use; pack each projection on its own");
  }
}

void check_one_expert(const PackedWeight& weight) {
  if (weight.spec.experts != 1) {
    fail("weight has ", weight.spec.experts,
         " experts; this call takes one, so pack a single matrix or use grouped_linear");
  }
}

size_t workspace_bytes(const TensorView& x, const PackedWeight& weight) {
  check_range("the number of rows in x", x.shape[0], 0, limits::routes, ", so split the batch");
  const Backend& backend = backend_for(weight.device);
  return x.shape[0] == 0 ? 0 : with_alignment_slack(backend.linear_workspace_bytes(x, weight));
}

/// What the three GEMMs have in common, once `call.x` has been checked.
void finish(CallCheck& check, const LinearCall& call, TypeSet out_types,
            const Resources& resources) {
  const int64_t rows = call.x.shape[0];
  const size_t bytes = workspace_bytes(call.x, call.weight);
  check_packed_data(check, "weight", call.weight);
  check.output("out", call.out,
               {out_types, {rows, call.weight.spec.out_features}, "[rows, outputs]"});
  if (call.offsets.present() || call.out.dtype != DType::float32)
    refuse_float32_on_gpu("weight", call.weight);
  const Resources lent = check.lend(resources, bytes);
  check.check_overlaps();
  if (rows != 0) backend_for(call.weight.device).linear(call, lent);
}

void float_gemm(CallCheck& check, const LinearCall& call, const Resources& resources) {
  const WeightSpec& spec = call.weight.spec;
  const LinearOptions& options = call.options;
  check_x(check, call.x, options.x_scales, call.weight);
  check.optional_input("bias", options.bias,
                       {float_types, {spec.experts, spec.out_features}, "[experts, outputs]"});
  check_static_scales(check, "static_scales", options.static_scales, call.weight);
  if (options.x_scales.present() && options.static_scales.present()) {
    fail("x_scales and static_scales were both given; x is already quantized, so leave ",
         "static_scales out");
  }
  finish(check, call, float_types, resources);
}

}  // namespace

size_t linear_workspace_bytes(const TensorView& x, const PackedWeight& weight) {
  check_weight(weight);
  const DType code_type = activation_quantization(weight).type;
  CallCheck check("weight", weight.device);
  if (takes_given_scales(weight.compute) && x.dtype == code_type) {
    check.input("x", x, {{code_type}, {any_size, weight.spec.in_features}, "[rows, inputs]"});
  } else {
    check_x(check, x, {}, weight);
  }
  return workspace_bytes(x, weight);
}

void linear(const TensorView& out, const TensorView& x, const PackedWeight& weight,
            const LinearOptions& options, const Resources& resources) {
  check_weight(weight);
  check_one_expert(weight);
  CallCheck check("weight", weight.device);
  float_gemm(check, {.out = out, .x = x, .weight = weight, .options = options}, resources);
}

void grouped_linear(const TensorView& out, const TensorView& x, const PackedWeight& weight,
                    const TensorView& offsets, const LinearOptions& options,
                    const Resources& resources) {
  check_weight(weight);
  CallCheck check("weight", weight.device);
  check.input("offsets", offsets, {index_types, {weight.spec.experts + 1}, "[experts + 1]"});
  float_gemm(check, {.out = out, .x = x, .weight = weight, .offsets = offsets, .options = options},
             resources);
}

void int8_linear(const TensorView& out, const TensorView& x, const PackedWeight& weight,
                 float alpha, const Resources& resources) {
  check_weight(weight);
  check_one_expert(weight);
  if (weight.spec.format != Format::int8 || weight.compute != Compute::int8) {
    fail("weight is ", weight.spec.format, " with ", weight.compute,
         " compute; int8_linear needs int8 weights packed for int8 compute");
  }
  if (out.dtype == DType::int32 && alpha != 1.0F) {
    fail("alpha is ", alpha, ", but an int32 output is exact; use alpha 1, or an int8 output");
  }
  if (!std::isfinite(alpha)) fail("alpha is ", alpha, "; use a number that is finite in float32");
  CallCheck check("weight", weight.device);
  check.input("x", x, {{DType::int8}, {any_size, weight.spec.in_features}, "[rows, inputs]"});
  finish(check, {.out = out, .x = x, .weight = weight, .alpha = alpha}, {DType::int8, DType::int32},
         resources);
}

}  // namespace turnout
