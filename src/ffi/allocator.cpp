#include "ffi/allocator.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <string>

namespace turnout::ffi {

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

}  // namespace turnout::ffi
