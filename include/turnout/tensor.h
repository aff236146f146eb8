// Non-owning views of the caller's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "turnout/export.h"

namespace turnout {

enum class DType : int32_t { float32, bfloat16, float16, float8_e4m3, int8, uint8, int32, int64 };

constexpr int element_bytes(DType type) {
  switch (type) {
    case DType::int64: return 8;
    case DType::float32:
    case DType::int32: return 4;
    case DType::bfloat16:
    case DType::float16: return 2;
    default: return 1;
  }
}

enum class DeviceType : int32_t { cpu, cuda };

struct Device {
  DeviceType type = DeviceType::cpu;
  int32_t index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// Strides count elements and may be zero or overlap in an input. `data` needs only the alignment
/// of one element. A default-made view, of rank 0, stands for an optional argument left out.
struct TensorView {
  static constexpr int max_rank = 4;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device = {};
  int32_t rank = 0;
  int64_t shape[max_rank] = {};
  int64_t strides[max_rank] = {};

  constexpr bool present() const { return rank != 0; }
};

/// A row-major view without gaps. Turnout writes only through arguments documented as outputs.
TURNOUT_API TensorView view(const void* data, DType dtype, std::initializer_list<int64_t> shape,
                            Device device = {});

/// What the caller lends to one call. The workspace lies on the tensors' device, needs no alignment
/// or initial value, and must not be shared by calls that may run at the same time.
struct Resources {
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  void* stream = nullptr;  ///< A cudaStream_t. The CPU ignores it.
  int32_t threads = 0;     ///< CPU threads; 0 takes OpenMP's setting. A GPU ignores it.
};

}  // namespace turnout
