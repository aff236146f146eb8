#include "turnout/weight.h"

#include <algorithm>

#include "api/checks.h"
#include "api/dispatch.h"
#include "core/formats.h"

namespace turnout {
namespace {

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

int64_t code_columns(const FormatInfo& format, int64_t inputs) {
  if (format.is_gguf()) return inputs / format.gguf.inputs * format.gguf.bytes;
  return ceil_div<int64_t>(inputs, element_bytes(format.code_type) * 8 / format.code_bits);
}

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
  const FormatInfo format = format_info(spec.format);
  const int64_t group = scale_group(spec);
  const auto codes = {spec.experts, spec.out_features, code_columns(format, spec.in_features)};
  const auto grid = {spec.experts, ceil_div<int64_t>(spec.out_features, format.block_outputs),
                     group == 0 ? 1 : ceil_div(spec.in_features, group)};
  const DType scale_type = scale_type_of(spec);
  const char* grid_axes = "[experts, outputs or their blocks, groups]";
  one(names.codes, weight.codes, true, {{format.code_type}, codes, "[experts, outputs, columns]"});
  if (scale_row == nullptr) {
    one(names.scales, weight.scales, format.has_scales(), {{scale_type}, grid, grid_axes});
  } else {
    CallCheck(names.codes, weight.codes.device)
        .input(names.scales, weight.scales, {{scale_type}, grid, grid_axes});
    check.output(names.scales, *scale_row, {{scale_type}, {spec.experts, 1, 1}, grid_axes});
  }
  one(names.zeros, weight.zeros, spec.has_zeros, {{format.code_type}, grid, grid_axes});
  one(names.global_scales, weight.global_scales, format.has_global_scale,
      {{DType::float32}, {spec.experts}, "[experts]"});
}

void check_own_memory(const PackedWeight& packed) {
  check_packed("packed", packed);
  if (packed.in_place.present) {
    fail("packed is read in place, so it has no packed form; give it memory of its own");
  }
  if (packed.gate_data != nullptr) {
    fail("packed has gate_data; pack or unpack each of the two alone, as an ungated weight");
  }
}

/// The checks of `prepack` and `unpack`, which differ in what they write.
Resources check_transfer(const PackedWeight& packed, const WeightView& weight,
                         const WeightView* gate, bool packing, const Resources& resources) {
  check_own_memory(packed);
  if (packed.gated != (gate != nullptr)) {
    fail("gate is ", gate == nullptr ? "missing" : "given", ", but packed.gated is ",
         packed.gated ? "true" : "false", "; pass a gate exactly for a gated weight");
  }
  CallCheck check("packed", packed.device);
  check_packed_data(check, "packed", packed, packing);
  const auto projection = [&](const Names& names, const WeightView& portable,
                              const WeightSpec& spec) {
    if (portable.spec != spec) {
      fail(names.weight, ".spec differs from packed.spec; use one spec for both");
    }
    check_tensors(check, names, portable, !packing);
  };
  projection(weight_names, weight, packed.spec);
  if (gate != nullptr) projection(gate_names, *gate, packed.gate_spec());
  check.check_overlaps();
  return check.lend(resources, 0);
}

bool wants_one_scale(const WeightView& quantized) {
  const TensorView& scales = quantized.scales;
  return scales.rank == 3 && scales.shape[1] > 1 && scales.strides[1] == 0;
}

constexpr const char* matrix_axes = "[experts, outputs, inputs]";

/// Float matrices that are read where they lie.
TensorView view_of(const PackedWeight& weight, const void* data) {
  const WeightSpec& spec = weight.spec;
  const InPlace& place = weight.in_place;
  return {.data = const_cast<void*>(data),
          .dtype = format_info(spec.format).code_type,
          .device = weight.device,
          .rank = 3,
          .shape = {spec.experts, spec.out_features, spec.in_features},
          .strides = {place.expert_stride, place.output_stride, place.input_stride}};
}

void check_matrices(CallCheck& check, const char* name, const TensorView& matrices) {
  CallCheck(name, matrices.device)
      .input(name, matrices, {float_types, {any_size, any_size, any_size}, matrix_axes});
  check.memory(name, matrices.data, static_cast<size_t>(extent_bytes(matrices)), false);
}

}  // namespace

size_t packed_expert_bytes(const PackedWeight& weight) {
  check_packed("weight", weight);
  if (weight.gate_data != nullptr) fail("weight has gate_data; ask for each of the two alone");
  return backend_for(weight.device).packed_expert_bytes(weight);
}

void place_experts(const PackedWeight& packed) {
  check_own_memory(packed);
  CallCheck check("packed", packed.device);
  check_packed_data(check, "packed", packed, true);
  backend_for(packed.device).place_experts(packed);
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
  if (!format_info(spec.format).has_scales()) {
    fail("the format of quantized is ", spec.format, "; use ",
         formats_where(&FormatInfo::has_scales), ", or prepack float weights as they are");
  }
  const bool one_scale = wants_one_scale(quantized);
  if (one_scale && !(format_info(spec.format).quantizes_per_tensor() && is_per_channel(spec))) {
    fail("scales has stride 0 along the outputs, which asks for one scale per matrix; that needs ",
         formats_where(&FormatInfo::quantizes_per_tensor),
         " without groups or zero points, not this ", spec.format, " spec");
  }
  TensorView scale_row = quantized.scales;
  scale_row.shape[1] = 1;
  CallCheck check("source", source.device);
  const auto shape = {spec.experts, spec.out_features, spec.in_features};
  check.input("source", source, {float_types, shape, matrix_axes});
  check_tensors(check, weight_names, quantized, true, one_scale ? &scale_row : nullptr);
  check.check_overlaps();
  backend_for(source.device).quantize(quantized, source, check.lend(resources, 0));
}

void check_in_place(CallCheck& check, const char* name, const PackedWeight& weight) {
  if (!format_info(weight.spec.format).reads_in_place) {
    fail(name, " is ", weight.spec.format, "; only ", formats_where(&FormatInfo::reads_in_place),
         " is read in place, so prepack it");
  }
  const TensorView matrices = view_of(weight, weight.data);
  check_matrices(check, name, matrices);
  if (weight.gated) check_matrices(check, "gate", view_of(weight, weight.in_place.gate));
  if (!backend_for(weight.device).reads_in_place(weight)) {
    fail(name, " has strides ", strides_of(matrices), " and starts at ", weight.data,
         "; a GPU reads in place only runs that start on multiples of 16 bytes, so prepack it");
  }
}

PackedWeight in_place(const TensorView& weight, const TensorView* gate) {
  CallCheck check("weight", weight.device);
  check.input("weight", weight, {float_types, {any_size, any_size, any_size}, matrix_axes});
  const auto [experts, outputs, inputs, unused] = weight.shape;
  if (gate != nullptr) {
    check.input("gate", *gate, {{weight.dtype}, {experts, outputs, inputs}, matrix_axes});
    if (!std::ranges::equal(strides_of(*gate).values, strides_of(weight).values)) {
      fail("gate has strides ", strides_of(*gate), "; give it those of weight, ",
           strides_of(weight), ", or prepack both");
    }
  }
  const Format narrow = weight.dtype == DType::bfloat16 ? Format::bfloat16 : Format::float16;
  return {
      .spec = {weight.dtype == DType::float32 ? Format::float32 : narrow, experts, outputs, inputs},
      .gated = gate != nullptr,
      .device = weight.device,
      .data = weight.data,
      .in_place = {true, gate != nullptr ? gate->data : nullptr, weight.strides[0],
                   weight.strides[1], weight.strides[2]}};
}

bool is_readable(const PackedWeight& weight) {
  check_packed("weight", weight);
  return !weight.in_place.present || backend_for(weight.device).reads_in_place(weight);
}

}  // namespace turnout
