// How every back end quantizes activations for 8-bit compute.
//
// A row, or for fp8_block each run of 128 inputs, gets one FP32 scale. A code is
// value * (1 / scale), rounded to nearest even and clamped to the largest code on both sides.
// Between an expert's projections, values are rounded to bfloat16 first. A NaN or an infinity makes
// a dynamic scale NaN, and with it the row's output.
#pragma once

#include <limits>

#include "core/portable.h"
#include "turnout/weight.h"

namespace turnout {

inline constexpr int fp8_block_size = 128;

TURNOUT_HOST_DEVICE constexpr float largest_code(Compute compute) {
  return compute == Compute::int8 ? 127.0F : 448.0F;
}

/// `magnitude` is the largest absolute value, or NaN if there is one among them.
TURNOUT_HOST_DEVICE constexpr float dynamic_scale(float magnitude, Compute compute) {
  constexpr float smallest = 0x1p-100F;  // Keeps the scale of zeros, and its reciprocal, finite.
  if (!(magnitude <= std::numeric_limits<float>::max())) {
    return std::numeric_limits<float>::quiet_NaN();
  }
  return (magnitude < smallest ? smallest : magnitude) / largest_code(compute);
}

}  // namespace turnout
