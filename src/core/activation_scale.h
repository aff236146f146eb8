// How every back end quantizes activations for 8-bit compute.
//
// A row, or each group of it (see ActivationQuantization), gets one FP32 scale. A code is
// value * (1 / scale), rounded to nearest even and clamped to the largest code on both sides.
// Between an expert's projections, values are rounded to bfloat16 first. A NaN or an infinity makes
// a dynamic scale NaN, and with it the row's output. A static scale clips an infinity, and a NaN
// still makes the row's output NaN.
//
// With int8_group, every 32 inputs get a scale: their value of largest magnitude over -128. That
// value then has the code -128 with no rounding error, and the others can use all 256 codes. Values
// between the projections stay FP32.
#pragma once

#include <limits>

#include "core/formats.h"
#include "core/portable.h"

namespace turnout {

/// Keeps the scale of zeros, and its reciprocal, finite.
inline constexpr float smallest_magnitude = 0x1p-100F;

constexpr bool is_integer(Compute compute) {
  return compute == Compute::int8 || compute == Compute::int8_group;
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
