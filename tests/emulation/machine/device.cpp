// The runtime calls that describe the one emulated device and move memory. Its memory is the
// host's.
#include "machine/device.h"

#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <new>
#include <string_view>
#include <utility>

#include "machine/card.h"
#include "machine/controls.h"
#include "machine/scheduler.h"

namespace turnout::emulation {
namespace {

constexpr std::align_val_t allocation_alignment{256};

thread_local cudaError_t last_error = cudaSuccess;
thread_local std::string last_report;

int primary_context;  // Only its address matters.
thread_local CUcontext current_context = nullptr;

}  // namespace

cudaError_t fail(cudaError_t status) { return last_error = status; }

cudaError_t fail_launch(std::string report) {
  last_report = std::move(report);
  return fail(cudaErrorLaunchFailure);
}

}  // namespace turnout::emulation

using namespace turnout::emulation;

void turnout_emulation_set_card(int capability, int sm_count, uint32_t cta_shared_bytes) {
  card = {capability, sm_count, cta_shared_bytes};
}

bool turnout::tile::ptx::has_tma() { return card.capability == 90; }

bool turnout::tile::ptx::has_fp8() { return card.capability >= 89; }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorLaunchFailure: return last_report.c_str();
  }
  return "unrecognized error code";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = static_cast<int>(reinterpret_cast<uintptr_t>(current_context) % 2);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device != 0) return fail(cudaErrorInvalidDevice);
  current_context = reinterpret_cast<CUcontext>(&primary_context);
  return cudaSuccess;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current_context = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  *id = reinterpret_cast<uintptr_t>(context != nullptr ? context : current_context);
  return CUDA_SUCCESS;
}

uintptr_t turnout_emulation_exchange_context(uintptr_t context) {
  return reinterpret_cast<uintptr_t>(
      std::exchange(current_context, reinterpret_cast<CUcontext>(context)));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (device != 0) return fail(cudaErrorInvalidDevice);
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = card.sm_count; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = static_cast<int>(card.cta_shared_bytes);
      break;
    case cudaDevAttrL2CacheSize: *value = 50 << 20; break;
    case cudaDevAttrComputeCapabilityMajor: *value = card.capability / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = card.capability % 10; break;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device != 0) return fail(cudaErrorInvalidDevice);
  *properties = {"an emulated GPU"};
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** entry, unsigned,
                                             unsigned long long, void*) {
  const std::pair<std::string_view, void*> functions[] = {
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(cuTensorMapEncodeTiled)},
      {"cuCtxGetCurrent", reinterpret_cast<void*>(cuCtxGetCurrent)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(cuCtxSetCurrent)},
      {"cuCtxGetId", reinterpret_cast<void*>(cuCtxGetId)}};
  *entry = nullptr;
  for (const auto& [known, function] : functions) {
    if (known == name) *entry = function;
  }
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer = std::memset(operator new(bytes, allocation_alignment), poison, bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  operator delete(pointer, allocation_alignment);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  if (bytes > 0) std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  if (bytes > 0) std::memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
