// How every back end quantizes activations for 8-bit compute.
//
// A row, or for fp8_block each run of 128 inputs, gets one FP32 scale. A code is
// value * (1 / scale), rounded to nearest even and clamped to the largest code on both sides.
// Between an expert's projections, values are rounded to bfloat16 first. A NaN or an infinity makes
// a dynamic scale NaN, and with it the row's output. A static scale clips an infinity, and a NaN
// still makes the row's output NaN.
//
// With int8_group, every 32 inputs get a scale: their value of largest magnitude over -128. That
// value keeps all its bits, and the others have all 256 codes.
#pragma once

#include <limits>

#include "core/portable.h"
#include "turnout/weight.h"

namespace turnout {

inline constexpr int fp8_block_size = 128;
inline constexpr int int8_group_size = 32;

/// Keeps the scale of zeros, and its reciprocal, finite.
inline constexpr float smallest_magnitude = 0x1p-100F;

constexpr bool is_integer(Compute compute) {
  return compute == Compute::int8 || compute == Compute::int8_group;
}

/// Whether the caller may bring codes or fixed scales of its own.
constexpr bool takes_given_scales(Compute compute) {
  return compute == Compute::int8 || compute == Compute::fp8;
}

TURNOUT_HOST_DEVICE constexpr float largest_code(Compute compute) {
  return compute == Compute::int8 ? 127.0F : 448.0F;
}

/// `magnitude` is the largest absolute value, or NaN if there is one among them.
TURNOUT_HOST_DEVICE constexpr float dynamic_scale(float magnitude, Compute compute) {
  if (!(magnitude <= std::numeric_limits<float>::max())) {
    return std::numeric_limits<float>::quiet_NaN();
  }
  return (magnitude < smallest_magnitude ? smallest_magnitude : magnitude) / largest_code(compute);
}

}  // namespace turnout
