// All that the back end asks of the CUDA runtime and driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "turnout/tensor.h"
#include "turnout/tile/types.h"

namespace turnout::cuda {

/// Shared memory on Hopper: what one block may have, what an SM has, and what it keeps per block.
inline constexpr int block_shared_bytes = 227 * 1024;
inline constexpr int sm_shared_bytes = 228 * 1024;
inline constexpr int reserved_shared_bytes = 1024;

/// Makes a Hopper GPU current while it lives, and throws DeviceError for any other device. A
/// current context of that GPU, such as a green one, stays. Any other context, or none, is put back
/// as a context: selecting the earlier device again would create one there.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  int sm_count() const { return sm_count_; }

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
  int sm_count_ = 0;
};

std::string describe_device(Device device);

struct LaunchShape {
  int64_t blocks = 1;
  int threads = 0;
  int shared_bytes = 0;
  /// The kernel may start before the one before it ends. Each of its threads then calls
  /// `ptx::wait_for_previous_kernel` before it touches anything that kernel may touch.
  bool chained = false;
  bool paired = false;  ///< In clusters of two.
};

/// Throws DeviceError unless `status` is success.
void check(cudaError_t status, const char* action);

/// Lets `kernel` have all of an SM's shared memory in the current context.
void allow_shared_memory(const void* kernel);

template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Params& params,
            cudaStream_t stream) {
  allow_shared_memory(reinterpret_cast<const void*>(kernel));
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {2, 1, 1};
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(static_cast<unsigned>(shape.threads));
  config.dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes);
  config.stream = stream;
  config.attrs = attributes + (shape.chained ? 0 : 1);
  config.numAttrs = (shape.chained ? 1 : 0) + (shape.paired ? 1 : 0);
  check(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
}

/// Describes `rows` rows of `row_bytes` bytes for tensor copies of `box_rows` by 128 bytes,
/// swizzled.
tile::TensorMap map_rows(const void* data, int64_t rows, int64_t row_bytes, int64_t stride_bytes,
                         int box_rows);

/// [depth][row][byte], with strides in bytes.
struct ByteTensor {
  const void* data = nullptr;
  int64_t row_bytes = 0;
  int64_t rows = 0;
  int64_t row_stride = 0;
  int64_t depth = 1;
  int64_t depth_stride = 0;
};

/// For `ptx::tensor_copy_3d`. A box is 64 or 128 bytes wide, and has the swizzle of that width.
tile::TensorMap map_matrices(const ByteTensor& tensor, int box_rows, int box_row_bytes);

}  // namespace turnout::cuda
