// The formats, the compute types that each supports, and the activations that can meet them.
#include "api/checks.h"
#include "api/dispatch.h"
#include "core/activation_scale.h"
#include "core/limits.h"

namespace turnout {
namespace {

void check_size(const char* name, const char* what, int64_t size, int64_t limit) {
  if (size < 1 || size > limit) {
    fail(name, " has ", size, " ", what, "; it must have from 1 to ", limit,
         size < 1 ? "" : ", so split it");
  }
}

bool supports(const WeightSpec& spec, Compute compute) {
  switch (compute) {
    case Compute::native: return true;
    case Compute::int8:
      return spec.format == Format::int4 ||
             (spec.format == Format::int8 && spec.group_size == 0 && !spec.has_zeros);
    case Compute::int8_group: return spec.format == Format::int4 || spec.format == Format::int8;
    case Compute::fp8:
      return spec.format == Format::int4 || spec.format == Format::fp8 ||
             spec.format == Format::fp8_block;
  }
  return false;
}

}  // namespace

void check_spec(const char* name, const WeightSpec& spec) {
  if (spec.format < Format::float32 || spec.format > Format::nvfp4) {
    fail("the format of ", name, " is ", spec.format, "; use a member of turnout::Format");
  }
  check_size(name, "experts", spec.experts, limits::experts);
  check_size(name, "outputs", spec.out_features, limits::features);
  check_size(name, "inputs", spec.in_features, limits::features);

  const bool integer = spec.format == Format::int4 || spec.format == Format::int8;
  const int32_t group = spec.group_size;
  if (group != 0 && !(integer && (group == 32 || group == 64 || group == 128))) {
    fail("group_size ", group, " of ", name, " is not supported for ", spec.format, "; use ",
         integer ? "32, 64, 128, or 0 for a whole row" : "0");
  }
  if (spec.has_zeros && !integer) {
    fail(name, " has zero points, but only int4 and int8 can, not ", spec.format,
         "; clear has_zeros");
  }
  const bool fp8 = spec.format == Format::fp8 || spec.format == Format::fp8_block;
  if ((integer || fp8) && !float_types.contains(spec.scale_type)) {
    fail<TypeError>("scale_type of ", name, " is ", spec.scale_type, "; for ", spec.format,
                    " it must be ", float_types);
  }
}

void check_packed(const char* name, const PackedWeight& weight) {
  const WeightSpec& spec = weight.spec;
  check_spec(name, spec);
  if (!supports(spec, weight.compute)) {
    fail("compute is ", weight.compute, ", which ", name, " in ", spec.format,
         spec.group_size != 0 ? " with groups" : "", spec.has_zeros ? " and zero points" : "",
         " does not support; the supported pairs are: every format with native compute (None in "
         "Python); int4, or int8 with whole-row scales and no zero points, with int8; int4 or int8 "
         "with int8_group; int4, fp8 or fp8_block with fp8");
  }
  if (weight.compute == Compute::int8 && spec.in_features > limits::int8_in_features) {
    fail(name, " has ", spec.in_features, " inputs; with int8 compute, more than ",
         limits::int8_in_features, " could overflow an int32 sum, so split it along its inputs");
  }
  if (spec.format == Format::float32 && runs_gpu_kernels(weight.device)) {
    fail<TypeError>(name, " has type float32, which only the CPU runs; for a GPU, convert it to ",
                    "bfloat16 or float16, or quantize it");
  }
}

void check_packed_data(CallCheck& check, const char* name, const PackedWeight& weight,
                       bool written) {
  check.check_device(name, weight.device);
  if (weight.in_place.present) return check_in_place(check, name, weight);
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
  const DType code_type = weight.compute == Compute::int8 ? DType::int8 : DType::float8_e4m3;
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
  const bool blocks = weight.spec.format == Format::fp8_block;
  const int64_t count = blocks ? ceil_div<int64_t>(inputs, fp8_block_size) : 1;
  check.input("x_scales", x_scales, {{DType::float32}, {x.shape[0], count}, "[rows, blocks]"});
}

void check_static_scales(CallCheck& check, const char* name, const TensorView& scales,
                         const PackedWeight& weight) {
  if (!scales.present()) return;
  if (!takes_given_scales(weight.compute) || weight.spec.format == Format::fp8_block) {
    fail(name, " was given for ", weight.spec.format, " with ", weight.compute,
         " compute; static scales need int8 or fp8 compute and a format other than fp8_block, so "
         "leave them out");
  }
  check.input(name, scales, {{DType::float32}, {weight.spec.experts}, "[experts]"});
}

}  // namespace turnout
