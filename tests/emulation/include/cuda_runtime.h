// Stands in for CUDA's header of the same name: the keywords, built-in variables and runtime calls
// that the kernels and their launchers use. Like the real one, it is included before every source.
#pragma once

#include <cstddef>
#include <cstdint>
#include <typeinfo>

#include "device_functions.h"

#define CUDART_VERSION 13000

// The tag marks kernels in the symbol table, where a test looks for any that never ran.
#define __global__ __attribute__((abi_tag("kernel")))
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(registers)
#define __grid_constant__

struct dim3 {
  constexpr dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};

// One launch runs at a time, and these follow the thread that is running.
extern dim3 threadIdx;
extern dim3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidDevice = 101,
  cudaErrorLaunchFailure = 719,
};

enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrL2CacheSize,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
};

enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
};

enum cudaMemcpyKind {
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault,
};

enum cudaLaunchAttributeID {
  cudaLaunchAttributeClusterDimension = 4,
  cudaLaunchAttributeProgrammaticStreamSerialization = 6
};
enum cudaSharedCarveout { cudaSharedmemCarveoutMaxShared = 100 };
enum cudaGetDriverEntryPointFlags { cudaEnableDefault };

/// Ignored: every call has finished when it returns.
using cudaStream_t = struct CUstream_st*;

struct cudaDeviceProp {
  char name[256];
};

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
    struct {
      unsigned x, y, z;
    } clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

cudaError_t cudaGetLastError();
/// For `cudaErrorLaunchFailure`, the report of the calling thread's last failed launch.
const char* cudaGetErrorString(cudaError_t status);

cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** entry, unsigned version,
                                             unsigned long long flags, void* result);

cudaError_t cudaMalloc(void** pointer, size_t bytes);
cudaError_t cudaFree(void* pointer);
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);

namespace turnout::emulation {

/// A kernel and its argument, with their types erased.
struct KernelCall {
  void* kernel;
  const void* params;
  const std::type_info* params_type;
  void (*invoke)(const KernelCall& call);
};

cudaError_t launch(const cudaLaunchConfig_t& config, const KernelCall& call);

}  // namespace turnout::emulation

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  static_assert(sizeof(Params) <= 4096, "a kernel's parameters may take 4 KB at most");
  const auto invoke = [](const turnout::emulation::KernelCall& call) {
    reinterpret_cast<void (*)(Params)>(call.kernel)(*static_cast<const Params*>(call.params));
  };
  return turnout::emulation::launch(
      *config, {reinterpret_cast<void*>(kernel), &params, &typeid(Params), invoke});
}
