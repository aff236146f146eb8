#include "cuda/common/runtime.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "turnout/error.h"

#ifndef TURNOUT_CUBINS  // src/cuda/targets.cmake defines both.
#define TURNOUT_CUBINS 80, 86, 89, 90, 100, 120
#define TURNOUT_PTX 90
#endif

namespace turnout::cuda {
namespace {

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "query the GPU");
  return value;
}

Target target_of(int capability) {
  return capability >= 90 ? Target::sm_90 : (capability == 89 ? Target::sm_89 : Target::sm_80);
}

/// As the driver chooses: the latest machine code of the same major version, and otherwise PTX.
Target loaded_target(int capability) {
  int best = 0;
  for (const int cubin : {TURNOUT_CUBINS}) {
    if (cubin / 10 == capability / 10 && cubin <= capability) best = std::max(best, cubin);
  }
  if (best != 0) return best == 90 ? Target::sm_90a : target_of(best);
  return TURNOUT_PTX != 0 && TURNOUT_PTX <= capability ? target_of(TURNOUT_PTX) : Target::none;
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
  const std::string device = "device cuda:" + std::to_string(index);
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || index >= count) {
    cudaGetLastError();
    const std::string found =
        status == cudaSuccess ? std::to_string(count) + " GPUs found" : cudaGetErrorString(status);
    throw DeviceError(device + " is not available (" + found +
                      "); use an NVIDIA GPU from Ampere on with a driver for CUDA " +
                      std::to_string(CUDART_VERSION / 1000) + ", or the CPU");
  }
#ifdef TURNOUT_IMITATED_CAPABILITY  // See docs/emulation.md.
  const int capability = TURNOUT_IMITATED_CAPABILITY;
  const int shared_bytes = least_cta_shared_bytes;
#else
  const int capability = attribute(cudaDevAttrComputeCapabilityMajor, index) * 10 +
                         attribute(cudaDevAttrComputeCapabilityMinor, index);
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
#endif
  const Target target = loaded_target(capability);
  if (target == Target::none) {
    const std::string name = capability_name(capability);
    throw DeviceError(device + " is " + gpu_name(index) + ", of compute capability " + name +
                      (capability < 80
                           ? "; use a GPU of 8.0 (Ampere) or later"
                           : ", for which this build has no kernels; build Turnout with " + name +
                                 " in TORCH_CUDA_ARCH_LIST") +
                      ", or use the CPU");
  }
  return {capability, target, attribute(cudaDevAttrMultiProcessorCount, index),
          shared_bytes + reserved_shared_bytes, attribute(cudaDevAttrL2CacheSize, index)};
}

std::string capability_name(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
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

const GpuProperties& prepare_kernel(const void* kernel) {
  static std::mutex mutex;
  static std::map<std::pair<unsigned long long, const void*>, GpuProperties> prepared;
  unsigned long long context = 0;  // An id is never reused, unlike a context's address.
  check_driver(driver().get_context_id(nullptr, &context), "query the current context");
  const std::lock_guard lock(mutex);
  if (const auto found = prepared.find({context, kernel}); found != prepared.end())
    return found->second;
  int device = 0;
  check(cudaGetDevice(&device), "query the current GPU");
  const GpuProperties gpu = query_gpu(device);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             gpu.cta_shared_bytes()),
        "raise a kernel's shared memory");
  // Kernels share an SM only if they agree on how it divides shared memory from L1.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "raise a kernel's shared memory");
  return prepared[{context, kernel}] = gpu;
}

tile::TensorMap map_rows(const void* data, int64_t rows, int64_t row_bytes, int64_t stride_bytes,
                         int box_rows) {
  return map_tensor({data, row_bytes, rows, stride_bytes}, 2, box_rows, tile::slab_bytes);
}

tile::TensorMap map_matrices(const ByteTensor& tensor, int box_rows, int box_row_bytes) {
  return map_tensor(tensor, 3, box_rows, box_row_bytes);
}

}  // namespace turnout::cuda
