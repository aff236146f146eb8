#include "turnout/weight.h"

#include "api/checks.h"
#include "api/dispatch.h"
#include "core/activation_scale.h"

namespace turnout {
namespace {

/// The table at Format, for one spec.
struct PortableForm {
  DType code_type;
  int64_t code_columns;
  DType scale_type = DType::float32;
  int64_t scale_rows = 0;  ///< Zero for a format without scales.
  int64_t scale_columns = 0;
};

PortableForm portable_form(const WeightSpec& spec) {
  const int64_t outputs = spec.out_features;
  const int64_t inputs = spec.in_features;
  const auto runs_of = [inputs](int64_t size) { return size == 0 ? 1 : ceil_div(inputs, size); };
  const DType scales = spec.scale_type;
  switch (spec.format) {
    case Format::float32: return {DType::float32, inputs};
    case Format::bfloat16: return {DType::bfloat16, inputs};
    case Format::float16: return {DType::float16, inputs};
    case Format::int4: return {DType::uint8, runs_of(2), scales, outputs, runs_of(spec.group_size)};
    case Format::int8: return {DType::int8, inputs, scales, outputs, runs_of(spec.group_size)};
    case Format::fp8: return {DType::float8_e4m3, inputs, scales, outputs, 1};
    case Format::fp8_block:
      return {DType::float8_e4m3, inputs, scales, ceil_div<int64_t>(outputs, fp8_block_size),
              runs_of(fp8_block_size)};
    case Format::mxfp4: return {DType::uint8, runs_of(2), DType::uint8, outputs, runs_of(32)};
    case Format::nvfp4: break;
  }
  return {DType::uint8, runs_of(2), DType::float8_e4m3, outputs, runs_of(16)};
}

struct Names {
  const char* weight;
  const char* codes;
  const char* scales;
  const char* zeros;
  const char* global_scales;
};

constexpr Names weight_names = {"weight", "codes", "scales", "zeros", "global_scales"};
constexpr Names gate_names = {"gate", "gate.codes", "gate.scales", "gate.zeros",
                              "gate.global_scales"};

/// `scale_row`, if given, is the one row that the scales repeat, and all that is written of them.
void check_tensors(CallCheck& check, const Names& names, const WeightView& weight, bool written,
                   const TensorView* scale_row = nullptr) {
  const WeightSpec& spec = weight.spec;
  const auto one = [&](const char* name, const TensorView& tensor, bool needed,
                       const Expected& expected) {
    if (needed) {
      written ? check.output(name, tensor, expected) : check.input(name, tensor, expected);
    } else if (tensor.present()) {
      fail(name, " was given, but this ", spec.format, " spec has none; leave it out");
    }
  };
  const PortableForm form = portable_form(spec);
  const auto codes = {spec.experts, spec.out_features, form.code_columns};
  const auto grid = {spec.experts, form.scale_rows, form.scale_columns};
  const char* grid_axes = "[experts, outputs or their blocks, groups]";
  one(names.codes, weight.codes, true, {{form.code_type}, codes, "[experts, outputs, columns]"});
  if (scale_row == nullptr) {
    one(names.scales, weight.scales, form.scale_rows != 0, {{form.scale_type}, grid, grid_axes});
  } else {
    CallCheck(names.codes, weight.codes.device)
        .input(names.scales, weight.scales, {{form.scale_type}, grid, grid_axes});
    check.output(names.scales, *scale_row, {{form.scale_type}, {spec.experts, 1, 1}, grid_axes});
  }
  one(names.zeros, weight.zeros, spec.has_zeros, {{form.code_type}, grid, grid_axes});
  one(names.global_scales, weight.global_scales, spec.format == Format::nvfp4,
      {{DType::float32}, {spec.experts}, "[experts]"});
}

/// The checks of `prepack` and `unpack`, which differ in what they write.
Resources check_transfer(const PackedWeight& packed, const WeightView& weight,
                         const WeightView* gate, bool packing, const Resources& resources) {
  check_packed("packed", packed);
  if (packed.in_place.present) {
    fail("packed is read in place, so it has no packed form; give it memory of its own");
  }
  if (packed.gated != (gate != nullptr)) {
    fail("gate is ", gate == nullptr ? "missing" : "given", ", but packed.gated is ",
         packed.gated ? "true" : "false", "; pass a gate exactly for a gated weight");
  }
  CallCheck check("packed", packed.device);
  check_packed_data(check, "packed", packed, packing);
  const auto projection = [&](const Names& names, const WeightView& portable) {
    if (portable.spec != packed.spec) {
      fail(names.weight, ".spec differs from packed.spec; use one spec for both");
    }
    check_tensors(check, names, portable, !packing);
  };
  projection(weight_names, weight);
  if (gate != nullptr) projection(gate_names, *gate);
  check.check_overlaps();
  return check.lend(resources, 0);
}

bool wants_one_scale(const WeightView& quantized) {
  const TensorView& scales = quantized.scales;
  return scales.rank == 3 && scales.shape[1] > 1 && scales.strides[1] == 0;
}

}  // namespace

size_t packed_expert_bytes(const PackedWeight& weight) {
  check_packed("weight", weight);
  return backend_for(weight.device).packed_expert_bytes(weight);
}

void prepack(const PackedWeight& packed, const WeightView& weight, const WeightView* gate,
             const Resources& resources) {
  const Resources lent = check_transfer(packed, weight, gate, true, resources);
  backend_for(packed.device).prepack(packed, weight, gate, lent);
}

void unpack(const WeightView& weight, const WeightView* gate, const PackedWeight& packed,
            const Resources& resources) {
  const Resources lent = check_transfer(packed, weight, gate, false, resources);
  backend_for(packed.device).unpack(weight, gate, packed, lent);
}

void quantize(const WeightView& quantized, const TensorView& source, const Resources& resources) {
  const WeightSpec& spec = quantized.spec;
  check_spec("quantized", spec);
  if (spec.format <= Format::float16) {
    fail("the format of quantized is ", spec.format,
         "; use int4, int8, fp8, fp8_block, mxfp4 or nvfp4, or prepack float weights as they are");
  }
  const bool one_scale = wants_one_scale(quantized);
  if (one_scale && ((spec.format != Format::int8 && spec.format != Format::fp8) ||
                    spec.group_size != 0 || spec.has_zeros)) {
    fail("scales has stride 0 along the outputs, which asks for one scale per matrix; that needs ",
         "int8 or fp8 without groups or zero points, not this ", spec.format, " spec");
  }
  TensorView scale_row = quantized.scales;
  scale_row.shape[1] = 1;
  CallCheck check("source", source.device);
  const auto shape = {spec.experts, spec.out_features, spec.in_features};
  check.input("source", source, {float_types, shape, "[experts, outputs, inputs]"});
  check_tensors(check, weight_names, quantized, true, one_scale ? &scale_row : nullptr);
  check.check_overlaps();
  backend_for(source.device).quantize(quantized, source, check.lend(resources, 0));
}

}  // namespace turnout
