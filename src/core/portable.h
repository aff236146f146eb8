// Lets one function serve host code and kernels.
#pragma once

#ifdef __CUDACC__
#define TURNOUT_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TURNOUT_HOST_DEVICE inline
#endif

namespace turnout {

template <class T>
TURNOUT_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
TURNOUT_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace turnout
