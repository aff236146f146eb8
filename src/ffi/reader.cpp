#include "ffi/reader.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <string>
#include <utility>

#include "api/call_check.h"

namespace turnout::ffi {
namespace {

[[noreturn]] void fail_for_lack_of(const char* name) {
  fail<TypeError>(name, " is missing: the Python package and its binary differ; build it again");
}

DType type_of(const char* name, DLDataType type) {
  const int bits = type.lanes == 1 ? type.bits : 0;
  if (type.code == kDLFloat && bits == 32) return DType::float32;
  if (type.code == kDLBfloat && bits == 16) return DType::bfloat16;
  if (type.code == kDLFloat && bits == 16) return DType::float16;
  if (type.code == kDLFloat8_e4m3fn && bits == 8) return DType::float8_e4m3;
  if (type.code == kDLInt && bits == 8) return DType::int8;
  if (type.code == kDLUInt && bits == 8) return DType::uint8;
  if (type.code == kDLInt && bits == 32) return DType::int32;
  if (type.code == kDLInt && bits == 64) return DType::int64;
  const char* family = type.code == kDLInt       ? "int"
                       : type.code == kDLUInt    ? "uint"
                       : type.code == kDLBool    ? "bool"
                       : type.code == kDLComplex ? "complex"
                                                 : "float";
  fail<TypeError>(name, " has type ", family, int{type.bits},
                  ", which Turnout does not read; convert values to float32, bfloat16 or float16, "
                  "8-bit codes to int8 or float8_e4m3fn, and indices to int32 or int64");
}

Device device_of(const char* name, DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type == kDLCUDA) return {DeviceType::cuda, device.device_id};
  fail(name, " is on a device of DLPack type ", static_cast<int>(device.device_type),
       "; move it to the CPU or a CUDA device");
}

TensorView view_of(const char* name, const DLTensor& tensor) {
  if (tensor.ndim < 1 || tensor.ndim > TensorView::max_rank) {
    fail(name, " has ", tensor.ndim, " dimensions; it must have from 1 to ", TensorView::max_rank);
  }
  TensorView result = {.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                       .dtype = type_of(name, tensor.dtype),
                       .device = device_of(name, tensor.device),
                       .rank = tensor.ndim};
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    result.shape[axis] = tensor.shape[axis];
    result.strides[axis] = tensor.strides[axis];  // Never null since DLPack 1.2.
  }
  return result;
}

std::span<const int64_t> leading_shape_of(const DLTensor& tensor) {
  return {tensor.shape, static_cast<size_t>(std::max(tensor.ndim - 1, 0))};
}

TensorView flattened(const char* name, const DLTensor& tensor) {
  if (tensor.ndim == 0) fail(name, " has shape []; it needs at least one dimension");
  const int last = tensor.ndim - 1;
  int64_t shape[] = {1, tensor.shape[last]};
  int64_t strides[] = {tensor.shape[last] * tensor.strides[last], tensor.strides[last]};
  for (int axis = last - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 1) continue;
    if (shape[0] == 1) strides[0] = tensor.strides[axis];
    const int64_t rows = shape[0] * tensor.shape[axis];
    if (rows != 0 && tensor.strides[axis] != shape[0] * strides[0]) {
      fail(name, " has no one stride between its rows; make it contiguous");
    }
    shape[0] = rows;
  }
  DLTensor flat = tensor;
  flat.ndim = 2;
  flat.shape = shape;
  flat.strides = strides;
  return view_of(name, flat);
}

TensorView flattened_like(const char* name, const DLTensor& tensor,
                          std::span<const int64_t> leading_shape, const char* alternative) {
  if (!std::ranges::equal(leading_shape_of(tensor), leading_shape)) {
    fail(name, " has shape ", Sizes{{tensor.shape, static_cast<size_t>(tensor.ndim)}},
         "; all but its last dimension must be ", Sizes{leading_shape}, ", as in the input",
         alternative);
  }
  return flattened(name, tensor);
}

/// How a float tensor holds a gate beside its up projection. These are the values of `gated`.
enum class Gate : int32_t { none, first_half, even_rows };

std::pair<TensorView, TensorView> up_and_gate(const char* name, const TensorView& stacked,
                                              Gate place) {
  if (stacked.rank != 3 || stacked.shape[1] % 2 != 0) {
    fail(name, " has shape ", shape_of(stacked), "; it must be [experts, 2 * inner, hidden]");
  }
  TensorView gate = stacked;
  gate.shape[1] /= 2;
  if (place == Gate::even_rows) gate.strides[1] *= 2;
  TensorView up = gate;
  const int64_t first_row = place == Gate::even_rows ? 1 : gate.shape[1];
  up.data = static_cast<std::byte*>(gate.data) +
            first_row * stacked.strides[1] * element_bytes(stacked.dtype);
  return {up, gate};
}

void* current_stream(Device device) {
  return device.type == DeviceType::cuda ? TVMFFIEnvGetStream(kDLCUDA, device.index) : nullptr;
}

}  // namespace

void* Allocator::allocate(size_t bytes, const char* role) {
  if (bytes == 0) return nullptr;
  const auto size = static_cast<int64_t>(bytes);
  const DLTensor& tensor = hook_ == nullptr ? from_torch(size) : from_hook(size, role);
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

const DLTensor& Allocator::from_torch(int64_t bytes) {
  // tvm-ffi takes it from the type of the call's tensors, as it takes the stream.
  const DLPackManagedTensorAllocator allocate_tensor = TVMFFIEnvGetDLPackManagedTensorAllocator();
  if (allocate_tensor == nullptr) {
    throw std::runtime_error(
        "tvm-ffi has no allocator from torch; unset TVM_FFI_SKIP_DLPACK_C_EXCHANGE_API");
  }
  DLTensor wanted = {};
  wanted.device = {device_.type == DeviceType::cuda ? kDLCUDA : kDLCPU, device_.index};
  wanted.ndim = 1;
  wanted.dtype = {kDLUInt, 8, 1};
  wanted.shape = &bytes;
  std::string message;
  const auto keep_message = [](void* target, const char*, const char* text) {
    *static_cast<std::string*>(target) = text;
  };
  DLManagedTensorVersioned* tensor = nullptr;
  if (allocate_tensor(&wanted, &tensor, &message, keep_message) != 0) throw OutOfMemory(message);
  held_.emplace_back(tensor, [](void* held) {
    auto* managed = static_cast<DLManagedTensorVersioned*>(held);
    managed->deleter(managed);
  });
  return tensor->dl_tensor;
}

const DLTensor& Allocator::from_hook(int64_t bytes, const char* role) {
  TVMFFIAny arguments[3] = {};
  arguments[0].type_index = arguments[1].type_index = kTVMFFIInt;
  arguments[0].v_int64 = bytes;
  arguments[1].v_int64 = device_.type == DeviceType::cuda ? device_.index : -1;
  arguments[2].type_index = kTVMFFIRawStr;
  arguments[2].v_c_str = role;
  TVMFFIAny tensor = {};
  if (TVMFFIFunctionCall(hook_, arguments, 3, &tensor) != 0) throw PythonError();
  held_.emplace_back(tensor.v_obj, [](void* held) { TVMFFIObjectDecRef(held); });
  return *TVMFFITensorGetDLTensorPtr(tensor.v_obj);
}

const TVMFFIAny& Reader::next(const char* name) {
  if (rest_.empty()) fail_for_lack_of(name);
  const TVMFFIAny& argument = rest_.front();
  rest_ = rest_.subspan(1);
  return argument;
}

void Reader::settings() {
  const TVMFFIAny& argument = next("settings");
  if (argument.type_index != kTVMFFIBytes) fail_for_lack_of("settings");
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(argument.v_obj);
  settings_ = {bytes->data, bytes->size};
}

double Reader::next_setting(const char* name) {
  double value = 0;
  if (settings_.size() < sizeof(value)) fail_for_lack_of(name);
  std::memcpy(&value, settings_.data(), sizeof(value));
  settings_.remove_prefix(sizeof(value));
  return value;
}

int64_t Reader::integer(const char* name) {
  if (has_settings()) return static_cast<int64_t>(next_setting(name));
  const TVMFFIAny& argument = next(name);
  if (argument.type_index == kTVMFFIFloat) {
    fail<TypeError>(name, " is the float ", argument.v_float64, "; pass an int");
  }
  if (argument.type_index != kTVMFFIInt) fail<TypeError>(name, " is no integer; pass an int");
  return argument.v_int64;
}

int32_t Reader::small_integer(const char* name) {
  using Range = std::numeric_limits<int32_t>;
  const int64_t value = integer(name);
  if (value < Range::min() || value > Range::max()) {
    fail(name, " is ", value, "; it must fit in 32 bits");
  }
  return static_cast<int32_t>(value);
}

float Reader::number(const char* name) {
  if (has_settings()) return static_cast<float>(next_setting(name));
  const TVMFFIAny& argument = next(name);
  if (argument.type_index == kTVMFFIInt) return static_cast<float>(argument.v_int64);
  if (argument.type_index != kTVMFFIFloat) fail<TypeError>(name, " is no number; pass a float");
  return static_cast<float>(argument.v_float64);
}

std::string_view Reader::text(const char* name) {
  const TVMFFIAny& argument = next(name);
  if (argument.type_index == kTVMFFIRawStr) return argument.v_c_str;
  if (argument.type_index == kTVMFFISmallStr) return {argument.v_bytes, argument.small_str_len};
  if (argument.type_index != kTVMFFIStr) fail<TypeError>(name, " is no text; pass a str");
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(argument.v_obj);
  return {bytes->data, bytes->size};
}

const DLTensor* Reader::next_tensor(const char* name) {
  if (rest_.empty() && has_settings()) return nullptr;
  const TVMFFIAny& argument = next(name);
  switch (argument.type_index) {
    case kTVMFFINone: return nullptr;
    case kTVMFFITensor: return TVMFFITensorGetDLTensorPtr(argument.v_obj);
    case kTVMFFIDLTensorPtr: return static_cast<const DLTensor*>(argument.v_ptr);
    default: fail<TypeError>(name, " is no tensor; pass a torch.Tensor");
  }
}

TensorView Reader::tensor(const char* name) {
  const DLTensor* tensor = next_tensor(name);
  return tensor == nullptr ? TensorView{} : view_of(name, *tensor);
}

TensorView Reader::input_rows(const char* name) {
  const DLTensor* tensor = next_tensor(name);
  if (tensor == nullptr) return {};
  leading_shape_ = leading_shape_of(*tensor);
  return flattened(name, *tensor);
}

TensorView Reader::output_rows(const char* name) {
  const DLTensor* tensor = next_tensor(name);
  return tensor == nullptr ? TensorView{} : flattened_like(name, *tensor, leading_shape_, "");
}

TensorView Reader::rows(const char* name) {
  const DLTensor* tensor = next_tensor(name);
  if (tensor == nullptr) return {};
  if (tensor->ndim == 2) return view_of(name, *tensor);
  return flattened_like(name, *tensor, leading_shape_, ", or be flattened into one");
}

Device Reader::device() {
  const std::string_view type = text("device");
  if (type != "cpu" && type != "cuda") fail("device is ", type, "; use the CPU or a CUDA device");
  return {type == "cpu" ? DeviceType::cpu : DeviceType::cuda, small_integer("device index")};
}

WeightSpec Reader::spec() {
  return {.format = choice<Format>("format"),
          .experts = integer("experts"),
          .out_features = integer("out_features"),
          .in_features = integer("in_features"),
          .group_size = small_integer("group_size"),
          .scale_type = choice<DType>("scale_type"),
          .has_zeros = integer("has_zeros") != 0};
}

WeightView Reader::weight_view(const WeightSpec& spec) {
  return {spec, tensor("codes"), tensor("scales"), tensor("zeros"), tensor("global_scales")};
}

PackedWeight Reader::layout() {
  PackedWeight weight = {.spec = spec(), .compute = choice<Compute>("compute")};
  const int32_t gate = small_integer("gated");  // 0, 1, or the gate's Format if it has its own.
  weight.gated = gate != 0;
  if (gate > 1) weight.gate_format = Format{gate};
  return weight;
}

PackedWeight Reader::readable(const TensorView& weight, const TensorView* gate) {
  const PackedWeight lying = in_place(weight, gate);
  if (!allocator_ || allocator_->device() != lying.device || is_readable(lying)) return lying;
  PackedWeight copy = {.spec = lying.spec, .gated = lying.gated, .device = lying.device};
  copy.data = allocator_->allocate(packed_expert_bytes(copy) * copy.spec.experts, "copy");
  const WeightView gate_view = {copy.spec, copy.gated ? *gate : TensorView{}};
  prepack(copy, {copy.spec, weight}, copy.gated ? &gate_view : nullptr,
          {.stream = current_stream(copy.device)});
  return copy;
}

PackedWeight Reader::layout_in(const char* name, const TensorView& data) {
  if (data.dtype != DType::uint8) {
    spec();  // The tensor has its own.
    choice<Compute>("compute");
    const auto place = choice<Gate>("gated");
    if (place == Gate::none) return readable(data, nullptr);
    const auto [up, gate] = up_and_gate(name, data, place);
    return readable(up, &gate);
  }
  if (data.data == nullptr) {
    fail(name, " has no memory; it was freed or resized, as offloading does, so bring it back ",
         "before the call");
  }
  PackedWeight weight = layout();
  weight.device = data.device;
  weight.data = data.data;
  // The API gets only a pointer, so this is the last place that knows the size.
  const auto bytes = static_cast<int64_t>(packed_expert_bytes(weight));
  if (extent_bytes(data) != weight.spec.experts * bytes || !has_no_gaps(data)) {
    fail(name, " holds ", shape_of(data), " bytes, but its layout on ", data.device, " takes [",
         weight.spec.experts, ", ", bytes, "]; pack it again, and move it with .to()");
  }
  return weight;
}

PackedWeight Reader::packed() { return layout_in("weight", tensor("weight")); }

/// Its settings are whether a GPU packed it, and then its layout.
PackedWeight Reader::marshalled_weight(const char* name, const TensorView& data) {
  const bool packed_on_gpu = integer("packed_on_gpu") != 0;
  if (data.dtype == DType::uint8 && packed_on_gpu != (data.device.type == DeviceType::cuda)) {
    fail(name, " was moved to ", data.device, " as plain bytes, as offloading does, but each ",
         "device has its own layout; use the module's to()");
  }
  return layout_in(name, data);
}

RouteOptions Reader::routing() {
  RouteOptions options;
  options.bias = tensor("bias");
  options.top_k = small_integer("top_k");
  options.scoring = choice<Scoring>("scoring");
  options.renormalize = integer("renormalize") != 0;
  options.num_groups = small_integer("num_groups");
  options.top_groups = small_integer("top_groups");
  options.group_score = choice<GroupScore>("group_score");
  options.scale = number("scale");
  return options;
}

Activation Reader::activation() {
  return {.kind = choice<ActivationKind>("activation"),
          .alpha = number("alpha"),
          .gate_limit = number("gate_limit"),
          .output_limit = number("output_limit"),
          .up_limit = number("up_limit"),
          .up_offset = number("up_offset"),
          .gate_softcap = number("gate_softcap"),
          .up_softcap = number("up_softcap")};
}

Experts Reader::experts() {
  const TensorView up = tensor("up");
  const TensorView down = tensor("down");
  Experts experts = {.up_bias = tensor("up_bias"),
                     .gate_bias = tensor("gate_bias"),
                     .down_bias = tensor("down_bias"),
                     .up_static_scales = tensor("up_static_scales"),
                     .down_static_scales = tensor("down_static_scales")};
  experts.up = marshalled_weight("up", up);
  experts.down = marshalled_weight("down", down);
  experts.activation = activation();
  experts.weights_on_input = integer("weights_on_input") != 0;
  return experts;
}

Layer Reader::layer() {
  const auto optional_weight = [this](const char* name) -> std::optional<PackedWeight> {
    const TensorView data = tensor(name);
    return data.present() ? std::optional(marshalled_weight(name, data)) : std::nullopt;
  };
  Layer layer = {.experts = experts()};
  if (settings_.empty()) return layer;
  layer.routing = routing();
  layer.router = optional_weight("router");
  layer.router_bias = tensor("router_bias");
  if (next_is_none()) return layer;
  layer.shared = experts();
  layer.shared_gate = optional_weight("shared_gate");
  return layer;
}

Allocator& Reader::allocator(Device device) {
  const TVMFFIAny& hook = next("allocator");
  return allocator_.emplace(device, hook.type_index == kTVMFFINone ? nullptr : hook.v_obj);
}

Resources Reader::resources(Device device) {
  return {.stream = current_stream(device), .threads = small_integer("threads")};
}

Resources Reader::resources_with_workspace(Device device) {
  const TensorView workspace = tensor("workspace");
  Resources lent = resources(device);
  if (!workspace.present()) return lent;
  CallCheck("the input", device).check_device("workspace", workspace.device);
  if (!has_no_gaps(workspace)) {
    fail("workspace has strides ", strides_of(workspace), "; pass a contiguous tensor");
  }
  lent.workspace = workspace.data;
  lent.workspace_bytes = static_cast<size_t>(extent_bytes(workspace));
  return lent;
}

}  // namespace turnout::ffi
