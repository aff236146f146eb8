// Checks weights against their rows of core/formats.h, and the activations and experts around them.
#include "api/checks.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "api/dispatch.h"
#include "core/formats.h"
#include "core/limits.h"

namespace turnout {
namespace {

void check_size(const char* name, const char* what, int64_t size, int64_t limit) {
  if (size < 1 || size > limit) {
    fail(name, " has ", size, " ", what, "; it must have from 1 to ", limit,
         size < 1 ? "" : ", so split it");
  }
}

void check_group_size(const char* name, const WeightSpec& spec) {
  const int sizes = format_info(spec.format).group_sizes;
  const auto group = static_cast<uint32_t>(spec.group_size);
  if (group == 0 || (std::has_single_bit(group) && (group & sizes) != 0)) return;
  std::ostringstream choices;
  for (int size = 1; size <= sizes; size *= 2) {
    if ((size & sizes) != 0) choices << size << ", ";
  }
  fail("group_size ", spec.group_size, " of ", name, " is not supported for ", spec.format,
       "; use ", choices.str(), sizes != 0 ? "or 0 for a whole row" : "0");
}

std::string supported_pairs() {
  std::ostringstream text;
  text << "every format with native compute (None in Python)";
  for (int code = 1; code < compute_count; ++code) {
    const uint32_t bit = compute_set(Compute{code});
    const std::string per_channel =
        formats_where([bit](auto& row) { return (row.per_channel_computes & bit) != 0; });
    text << "; " << formats_where([bit](auto& row) { return (row.computes & bit) != 0; });
    if (!per_channel.empty()) {
      text << ", or " << per_channel << " with whole-row scales and no zero points,";
    }
    text << " with " << Compute{code};
  }
  return text.str();
}

void check_activation(const Activation& activation) {
  if (activation.kind < ActivationKind::identity || activation.kind > ActivationKind::situ) {
    fail("activation.kind is ", static_cast<int>(activation.kind),
         "; use a member of turnout::ActivationKind");
  }
  const auto require = [](const char* name, float value, bool holds, const char* rule) {
    if (!holds) fail("activation.", name, " is ", value, "; it must be ", rule);
  };
  const auto finite = [&](const char* name, float value) {
    require(name, value, std::isfinite(value), "finite");
  };
  const auto upper_limit = [&](const char* name, float value) {
    require(name, value, value > -Activation::no_limit, "a number, or infinity for no limit");
  };
  const auto softcap = [&](const char* name, float value) {
    require(name, value, std::isfinite(value) && value > 0, "finite and above 0");
  };
  finite("alpha", activation.alpha);
  finite("up_offset", activation.up_offset);
  upper_limit("gate_limit", activation.gate_limit);
  upper_limit("output_limit", activation.output_limit);
  require("up_limit", activation.up_limit, activation.up_limit >= 0, "0 or more");
  softcap("gate_softcap", activation.gate_softcap);
  softcap("up_softcap", activation.up_softcap);
}

void check_gguf(const char* name, const PackedWeight& weight) {
  const bool is_gguf = format_info(weight.spec.format).is_gguf();
  const bool on_gpu = runs_gpu_kernels(weight.device);
  if (on_gpu && !format_info(weight.spec.format).runs_on_gpu()) {
    fail(name, " is ", weight.spec.format, ", and of GGUF's formats a GPU runs only ",
         formats_where([](auto& row) { return row.is_gguf() && row.runs_on_gpu(); }),
         "; keep it on the CPU, or quantize its values again");
  }
  if (!weight.gate_format && weight.gate_data == nullptr) return;
  if (!weight.gated) fail(name, " has gate_format or gate_data, but is not gated; set gated");
  const WeightSpec gate = weight.gate_spec();
  check_spec("gate", gate);
  if (on_gpu || !is_gguf || !format_info(gate.format).is_gguf()) {
    fail("the gate of ", name, " is ", gate.format, " and up is ", weight.spec.format,
         "; only in GGUF's formats and on the CPU can they differ or lie apart, so pack them ",
         "together, in one");
  }
}

void check_projections(const PackedWeight& up, const PackedWeight& down) {
  check_packed("up", up);
  check_packed("down", down);
  refuse_float32_on_gpu("up", up);
  refuse_float32_on_gpu("down", down);
  const auto found = {down.spec.experts, down.spec.out_features, down.spec.in_features};
  const auto needed = {up.spec.experts, up.spec.in_features, up.spec.out_features};
  if (!std::ranges::equal(found, needed)) {
    fail("down has shape ", Sizes{found},
         "; to match up it must be [experts, hidden, inner] = ", Sizes{needed});
  }
  if (down.gated) fail("down is gated; pack the gate with up");
  if (down.compute != up.compute) {
    fail("down has ", down.compute, " compute, but up has ", up.compute,
         "; pack both for the same compute type");
  }
}

}  // namespace

void check_spec(const char* name, const WeightSpec& spec) {
  const FormatInfo format = format_info(spec.format);
  if (format.name == nullptr) {
    fail("the format of ", name, " is ", spec.format, "; use a member of turnout::Format");
  }
  check_size(name, "experts", spec.experts, limits::experts);
  check_size(name, "outputs", spec.out_features, limits::features);
  check_size(name, "inputs", spec.in_features, limits::features);
  check_group_size(name, spec);
  if (format.is_gguf() && spec.in_features % format.block_inputs != 0) {
    fail(name, " has ", spec.in_features, " inputs; in ", spec.format, " it needs a multiple of ",
         format.block_inputs);
  }
  if (spec.has_zeros && format.offset != OffsetKind::zero_point) {
    fail(name, " has zero points, but only ",
         formats_where([](auto& row) { return row.offset == OffsetKind::zero_point; }),
         " can, not ", spec.format, "; clear has_zeros");
  }
  if (format.scale == ScaleKind::floats && !float_types.contains(spec.scale_type)) {
    fail<TypeError>("scale_type of ", name, " is ", spec.scale_type, "; for ", spec.format,
                    " it must be ", float_types);
  }
}

void check_packed(const char* name, const PackedWeight& weight) {
  const WeightSpec& spec = weight.spec;
  check_spec(name, spec);
  check_gguf(name, weight);
  if (!supports(spec, weight.compute)) {
    fail("compute is ", weight.compute, ", which ", name, " in ", spec.format,
         spec.group_size != 0 ? " with groups" : "", spec.has_zeros ? " and zero points" : "",
         " does not support; the supported pairs are: ", supported_pairs());
  }
  if (weight.compute == Compute::int8 && spec.in_features > limits::int8_in_features) {
    fail(name, " has ", spec.in_features, " inputs; with int8 compute, more than ",
         limits::int8_in_features,
         " could overflow an int32 accumulator, so split it along its inputs");
  }
  if (spec.experts > 1 || weight.gated || weight.in_place.present)
    refuse_float32_on_gpu(name, weight);
}

void refuse_float32_on_gpu(const char* name, const PackedWeight& weight) {
  if (weight.spec.format == Format::float32 && runs_gpu_kernels(weight.device)) {
    fail<TypeError>(name,
                    " has type float32, which only the CPU runs, except as one matrix with a ",
                    "float32 output; for a GPU, convert it to bfloat16 or float16, or quantize it");
  }
}

void check_packed_data(CallCheck& check, const char* name, const PackedWeight& weight,
                       bool written) {
  check.check_device(name, weight.device);
  if (weight.in_place.present) return check_in_place(check, name, weight);
  if (weight.gate_data != nullptr) {
    PackedWeight part = {weight.spec, weight.compute, false, weight.device, weight.data};
    check_packed_data(check, name, part, written);
    part.spec = weight.gate_spec();
    part.data = const_cast<void*>(weight.gate_data);
    return check_packed_data(check, "gate_data", part, written);
  }
  const size_t expert_bytes = backend_for(weight.device).packed_expert_bytes(weight);
  check.memory(name, weight.data, expert_bytes * static_cast<size_t>(weight.spec.experts), written);
  if (reinterpret_cast<uintptr_t>(weight.data) % packed_alignment != 0) {
    fail(name, " starts at ", weight.data, "; allocate packed weights aligned to ",
         packed_alignment, " bytes");
  }
}

void check_activation_type(const char* name, DType type, const PackedWeight& weight) {
  if (!float_types.contains(type)) {
    fail<TypeError>(name, " has type ", type, "; it must be ", float_types);
  }
  if (type == DType::float32 && runs_gpu_kernels(weight.device)) {
    fail<TypeError>(name, " has type float32, which only the CPU runs; on a GPU, use bfloat16 or ",
                    "float16");
  }
  const Format format = weight.spec.format;
  if ((format == Format::bfloat16 && type == DType::float16) ||
      (format == Format::float16 && type == DType::bfloat16)) {
    fail<TypeError>(name, " has type ", type, ", but the weights are ", format,
                    "; convert one to the type of the other");
  }
}

void check_x(CallCheck& check, const TensorView& x, const TensorView& x_scales,
             const PackedWeight& weight) {
  const int64_t inputs = weight.spec.in_features;
  const bool eight_bit = takes_given_scales(weight.compute);
  const ActivationQuantization quantization = activation_quantization(weight);
  const DType code_type = quantization.type;
  if (!x_scales.present()) {
    if (eight_bit && x.dtype == code_type) {
      fail<TypeError>("x has type ", x.dtype, " but no x_scales; pass its scales, or float input");
    }
    check.input("x", x, {float_types, {any_size, inputs}, "[rows, inputs]"});
    check_activation_type("x", x.dtype, weight);
    return;
  }
  if (!eight_bit) {
    fail("x_scales was given, but the weights have ", weight.compute,
         " compute; pack them for int8 or fp8 compute, or pass float input without scales");
  }
  if (x.dtype != code_type) {
    fail<TypeError>("x has type ", x.dtype, "; with x_scales and ", weight.compute,
                    " compute it must be ", code_type, ", so quantize it or leave x_scales out");
  }
  check.input("x", x, {{code_type}, {any_size, inputs}, "[rows, inputs]"});
  const int64_t count = quantization.scales_per_row(inputs);
  check.input("x_scales", x_scales, {{DType::float32}, {x.shape[0], count}, "[rows, blocks]"});
}

void check_static_scales(CallCheck& check, const char* name, const TensorView& scales,
                         const PackedWeight& weight) {
  if (!scales.present()) return;
  if (!activation_quantization(weight).takes_static_scales()) {
    fail(name, " was given for ", weight.spec.format, " with ", weight.compute,
         " compute; static scales need int8 or fp8 compute and a format other than ",
         formats_where([](auto& row) {
           return (row.computes & compute_set(Compute::fp8)) != 0 && row.block_inputs != 0;
         }),
         ", so leave them out");
  }
  check.input(name, scales, {{DType::float32}, {weight.spec.experts}, "[experts]"});
}

void check_experts(CallCheck& check, const Experts& experts) {
  check_projections(experts.up, experts.down);
  check.check_device("down", experts.down.device);
  check_activation(experts.activation);
  if (experts.gate_bias.present() && !experts.up.gated) {
    fail("gate_bias was given, but there is no gate; pass a gate or leave gate_bias out");
  }
  const WeightSpec& up = experts.up.spec;
  const auto inner = {up.experts, up.out_features};
  const auto hidden = {up.experts, up.in_features};
  check.optional_input("up_bias", experts.up_bias, {float_types, inner, "[experts, inner]"});
  check.optional_input("gate_bias", experts.gate_bias, {float_types, inner, "[experts, inner]"});
  check.optional_input("down_bias", experts.down_bias, {float_types, hidden, "[experts, hidden]"});
  check_static_scales(check, "up_static_scales", experts.up_static_scales, experts.up);
  check_static_scales(check, "down_static_scales", experts.down_static_scales, experts.down);
}

}  // namespace turnout
