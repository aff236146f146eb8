#include "cuda/common/runtime.h"

#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "turnout/error.h"

namespace turnout::cuda {
namespace {

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "query the GPU");
  return value;
}

template <class Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, nullptr),
        "look up a function of the driver");
  if (found == nullptr) throw DeviceError(std::string("the driver lacks ") + name + "; update it");
  return reinterpret_cast<Function*>(found);
}

/// Looked up at run time, so that the library loads on a machine with no driver.
struct Driver {
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  decltype(&cuCtxGetCurrent) get_context =
      driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set_context =
      driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  decltype(&cuCtxGetId) get_context_id = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void check_driver(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  throw DeviceError(std::string("CUDA could not ") + action + ": driver error " +
                    std::to_string(status));
}

tile::TensorMap map_tensor(const ByteTensor& tensor, int rank, int box_rows, int box_row_bytes) {
  static_assert(sizeof(CUtensorMap) == sizeof(tile::TensorMap));
  const auto count = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t extents[] = {count(tensor.row_bytes), count(tensor.rows), count(tensor.depth)};
  const cuuint64_t strides[] = {count(tensor.row_stride), count(tensor.depth_stride)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(box_row_bytes),
                            static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t element_strides[] = {1, 1, 1};
  tile::TensorMap map = {};
  const CUresult status = driver().encode_tensor_map(
      reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT8,
      static_cast<cuuint32_t>(rank), const_cast<void*>(tensor.data), extents, strides, box,
      element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
      box_row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError("the driver refused (error " + std::to_string(status) + ") to describe " +
                      std::to_string(tensor.rows) + " rows of " + std::to_string(tensor.row_bytes) +
                      " bytes, " + std::to_string(tensor.row_stride) + " bytes apart");
  }
  return map;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that the next call does not report it again.
  throw DeviceError(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

GpuProperties query_gpu(int index) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || index >= count) {
    cudaGetLastError();
    const std::string found =
        status == cudaSuccess ? std::to_string(count) + " GPUs found" : cudaGetErrorString(status);
    throw DeviceError("device cuda:" + std::to_string(index) + " is not available (" + found +
                      "); use a Hopper GPU with a driver for CUDA " +
                      std::to_string(CUDART_VERSION / 1000) + ", or the CPU");
  }
  return {attribute(cudaDevAttrComputeCapabilityMajor, index),
          attribute(cudaDevAttrComputeCapabilityMinor, index),
          attribute(cudaDevAttrMultiProcessorCount, index)};
}

std::string gpu_name(int index) {
  cudaDeviceProp properties = {};
  check(cudaGetDeviceProperties(&properties, index), "query the GPU");
  return properties.name;
}

DeviceScope::DeviceScope(Device device) {
  check_driver(driver().get_context(&previous_), "query the current context");
  int current = -1;
  if (previous_ != nullptr) check(cudaGetDevice(&current), "query the current GPU");
  if (current == device.index) return;
  check(cudaSetDevice(device.index), "select the GPU");
  switched_ = true;
}

DeviceScope::~DeviceScope() {
  if (switched_) driver().set_context(previous_);
}

void allow_shared_memory(const void* kernel) {
  static std::mutex mutex;
  static std::set<std::pair<unsigned long long, const void*>> allowed;
  unsigned long long context = 0;  // An id is never reused, unlike a context's address.
  check_driver(driver().get_context_id(nullptr, &context), "query the current context");
  const std::lock_guard lock(mutex);
  if (allowed.contains({context, kernel})) return;
  int device = 0;
  check(cudaGetDevice(&device), "query the current GPU");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)),
        "raise a kernel's shared memory");
  // Kernels share an SM only if they agree on how it divides shared memory from L1.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "raise a kernel's shared memory");
  allowed.insert({context, kernel});
}

tile::TensorMap map_rows(const void* data, int64_t rows, int64_t row_bytes, int64_t stride_bytes,
                         int box_rows) {
  return map_tensor({data, row_bytes, rows, stride_bytes}, 2, box_rows, tile::slab_bytes);
}

tile::TensorMap map_matrices(const ByteTensor& tensor, int box_rows, int box_row_bytes) {
  return map_tensor(tensor, 3, box_rows, box_row_bytes);
}

}  // namespace turnout::cuda
