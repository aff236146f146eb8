#include "core/step.h"

#include "api/call_check.h"

namespace turnout {
namespace {

void check_contiguous_rows(const char* name, const TensorView& tensor) {
  if (tensor.present() && tensor.strides[tensor.rank - 1] != 1) {
    fail(name, " has strides ", strides_of(tensor), "; its last must be 1");
  }
}

}  // namespace

void rms_norm(const NormCall& call, const Resources& resources) {
  CallCheck check("the kernel", {});
  check.input("x", call.x, {float_types, {any_size, any_size}, "[rows, width]"});
  const int64_t width = call.x.shape[1];
  check.input("weight", call.weight, {float_types, {width}, "[width]"});
  check.output("out", call.out, {float_types, {call.x.shape[0], width}, "[rows, width]"});
  check.check_overlaps(&call.x);
  cpu::rms_norm(call, resources);
}

void attend(const AttentionCall& call, const Resources& resources) {
  CallCheck check("the kernel", {});
  const char* axes = "[batch, kv heads, capacity, width]";
  check.output("keys", call.keys, {float_types, {any_size, any_size, any_size, any_size}, axes});
  const auto [batch, kv_heads, capacity, width] = call.keys.shape;
  check.output("values", call.values,
               {{call.keys.dtype}, {batch, kv_heads, capacity, width}, axes});
  check.output("out", call.out, {float_types, {batch, any_size}, "[batch, heads * width]"});
  const int64_t outputs = call.out.shape[1];
  check_range("the number of kv heads", kv_heads, 1, outputs);
  check_range("a head's width", width, 1, widest_head);
  if (width % head_width_multiple != 0 || outputs % (kv_heads * width) != 0) {
    fail("keys has shape ", shape_of(call.keys), "; its width must be a multiple of ",
         head_width_multiple, ", and its heads must divide the ", outputs, " outputs evenly");
  }
  check_range("position", call.position, 0, capacity - 1);
  check_range("first", call.first, 0, call.position);
  check.input("heads", call.heads,
              {float_types, {batch, outputs + 2 * kv_heads * width}, "[batch, q, k and v]"});
  check.optional_input("rotation", call.rotation,
                       {{DType::float32}, {batch, width, width}, "[batch, width, width]"});
  check.optional_input(
      "mask", call.mask,
      {{DType::float32}, {batch, call.position + 1 - call.first}, "[batch, tokens]"});
  check.optional_input("sinks", call.sinks, {float_types, {outputs / width}, "[heads]"});
  check_contiguous_rows("keys", call.keys);
  check_contiguous_rows("values", call.values);
  check_contiguous_rows("rotation", call.rotation);
  check.check_overlaps();
  cpu::attend(call, resources);
}

}  // namespace turnout
