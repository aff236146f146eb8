// All that the back end asks of the CUDA runtime and driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "cuda/common/gpu.h"
#include "cuda/common/matrix.h"
#include "turnout/tensor.h"
#include "turnout/tile/types.h"

namespace turnout::cuda {

/// Throws DeviceError if there is no such GPU, or this build has no code for it.
GpuProperties query_gpu(int index);

std::string gpu_name(int index);

/// Such as "8.6".
std::string capability_name(int capability);

/// Makes a GPU current while it lives. A current context of that GPU, such as a green one, stays.
/// Any other context, or none, is put back as a context: selecting the earlier device again would
/// create one there.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

struct LaunchShape {
  int64_t ctas = 1;
  int threads = 0;
  int shared_bytes = 0;
  /// Programmatic dependent launch: the kernel may start before the previous one ends. Each of its
  /// threads then calls `ptx::wait_for_previous_kernel` before it touches what that kernel may
  /// touch. A GPU that lacks it runs the kernels one after the other.
  bool pdl = false;
  bool clustered = false;  ///< In clusters of two CTAs.
};

/// Throws DeviceError unless `status` is success.
void check(cudaError_t status, const char* action);

/// Lets `kernel` have all of an SM's shared memory in the current context, and describes its GPU.
const GpuProperties& prepare_kernel(const void* kernel);

template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Params& params,
            cudaStream_t stream) {
  const bool pdl = prepare_kernel(reinterpret_cast<const void*>(kernel)).has_pdl() && shape.pdl;
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {2, 1, 1};
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(shape.ctas));
  config.blockDim = dim3(static_cast<unsigned>(shape.threads));
  config.dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes);
  config.stream = stream;
  config.attrs = attributes + (pdl ? 0 : 1);
  config.numAttrs = (pdl ? 1 : 0) + (shape.clustered ? 1 : 0);
  check(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
}

/// Describes `rows` rows of `row_bytes` bytes for TMA copies of `box_rows` by 128 bytes,
/// swizzled.
tile::TensorMap map_rows(const void* data, int64_t rows, int64_t row_bytes, int64_t stride_bytes,
                         int box_rows);

/// For `ptx::tma_load_3d`. A box is 64 or 128 bytes wide, and has the swizzle of that width.
tile::TensorMap map_matrices(const ByteTensor& tensor, int box_rows, int box_row_bytes);

}  // namespace turnout::cuda
