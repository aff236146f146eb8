#include "cuda/runtime.h"

#include <cuda.h>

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

std::string device_name(int index) {
  cudaDeviceProp properties = {};
  check(cudaGetDeviceProperties(&properties, index), "query the GPU");
  return properties.name;
}

void require_hopper(int index) {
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
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, index);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor, index);
  if (major != 9 || minor != 0) {
    throw DeviceError("device cuda:" + std::to_string(index) + " is " + device_name(index) +
                      ", of compute capability " + std::to_string(major) + "." +
                      std::to_string(minor) +
                      "; the kernels need 9.0, so use a Hopper GPU (H100, H200) or the CPU");
  }
}

// Looked up at run time, so that the library loads on a machine with no driver.
decltype(&cuTensorMapEncodeTiled) tensor_map_encoder() {
  static void* const entry = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                           cudaEnableDefault, nullptr),
          "find cuTensorMapEncodeTiled");
    if (found == nullptr) throw DeviceError("the driver has no tensor copies; update it");
    return found;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report this failure again.
  throw DeviceError(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status));
}

DeviceScope::DeviceScope(Device device) : index_(device.index) {
  require_hopper(index_);
  sm_count_ = attribute(cudaDevAttrMultiProcessorCount, index_);
  check(cudaGetDevice(&previous_), "query the current GPU");
  // Also when it is current already: a new thread has no context until this call.
  check(cudaSetDevice(index_), "select the GPU");
}

DeviceScope::~DeviceScope() {
  if (previous_ != index_) cudaSetDevice(previous_);
}

std::string describe_device(Device device) {
  require_hopper(device.index);
  return device_name(device.index) + ", " +
         std::to_string(attribute(cudaDevAttrMultiProcessorCount, device.index)) +
         " SMs, using sm_90a";
}

void allow_shared_memory(const void* kernel) {
  static std::mutex mutex;
  static std::set<std::pair<int, const void*>> allowed;
  int device = 0;
  check(cudaGetDevice(&device), "query the current GPU");
  const std::lock_guard lock(mutex);
  if (allowed.contains({device, kernel})) return;
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, block_shared_bytes),
      "raise a kernel's shared memory");
  // Kernels share an SM only if they agree on how it divides shared memory from L1.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "raise a kernel's shared memory");
  allowed.insert({device, kernel});
}

tile::TensorMap map_rows(const void* data, int64_t rows, int64_t row_bytes, int64_t stride_bytes,
                         int box_rows) {
  static_assert(sizeof(CUtensorMap) == sizeof(tile::TensorMap));
  const cuuint64_t extents[] = {static_cast<cuuint64_t>(row_bytes), static_cast<cuuint64_t>(rows)};
  const cuuint64_t strides[] = {static_cast<cuuint64_t>(stride_bytes)};
  const cuuint32_t box[] = {128, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t element_strides[] = {1, 1};
  tile::TensorMap map = {};
  const CUresult status =
      tensor_map_encoder()(reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT8, 2,
                           const_cast<void*>(data), extents, strides, box, element_strides,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw DeviceError("the driver refused (error " + std::to_string(status) + ") to describe " +
                      std::to_string(rows) + " rows of " + std::to_string(row_bytes) + " bytes, " +
                      std::to_string(stride_bytes) + " bytes apart");
  }
  return map;
}

}  // namespace turnout::cuda
