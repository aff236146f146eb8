// Float weights that are read where they lie.
#include <algorithm>

#include "api/checks.h"
#include "api/dispatch.h"
#include "api/overlap.h"

namespace turnout {
namespace {

constexpr const char* axes = "[experts, outputs, inputs]";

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
      .input(name, matrices, {float_types, {any_size, any_size, any_size}, axes});
  check.memory(name, matrices.data, static_cast<size_t>(extent_bytes(matrices)), false);
}

}  // namespace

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
  check.input("weight", weight, {float_types, {any_size, any_size, any_size}, axes});
  const auto [experts, outputs, inputs, unused] = weight.shape;
  if (gate != nullptr) {
    check.input("gate", *gate, {{weight.dtype}, {experts, outputs, inputs}, axes});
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
