// Floating-point formats from their definitions, sharing no code with the library or the emulation.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace turnout::probe {

struct NumberFormat {
  int exponent_bits;
  int mantissa_bits;
  bool has_infinity;  ///< Without one, it saturates and only the last code is NaN.

  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
  uint32_t nan() const { return sign() - 1; }
  uint32_t largest() const { return has_infinity ? sign() - (1U << mantissa_bits) : nan() - 1; }

  double decode(uint32_t code) const {
    const uint32_t magnitude = code & nan();
    if (magnitude > largest()) return std::numeric_limits<double>::quiet_NaN();
    const int binade = std::max(static_cast<int>(magnitude >> mantissa_bits) - 1, 0);
    const double units = magnitude - (static_cast<uint32_t>(binade) << mantissa_bits);
    const double value = has_infinity && magnitude == largest()
                             ? std::numeric_limits<double>::infinity()
                             : std::ldexp(units, least_exponent() + binade - mantissa_bits);
    return (code & sign()) != 0 ? -value : value;
  }

  /// Rounds to nearest even.
  uint32_t encode(double value) const {
    if (std::isnan(value)) return nan();
    const double magnitude = std::min(std::abs(value), 0x1p200);
    const int exponent =
        magnitude == 0 ? least_exponent() : std::max(std::ilogb(magnitude), least_exponent());
    const double code = std::ldexp(exponent - least_exponent(), mantissa_bits) +
                        std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent));
    return static_cast<uint32_t>(std::min<double>(code, largest())) |
           (std::signbit(value) ? sign() : 0);
  }
};

inline constexpr NumberFormat f32_format = {8, 23, true};
inline constexpr NumberFormat bf16_format = {8, 7, true};
inline constexpr NumberFormat f16_format = {5, 10, true};
inline constexpr NumberFormat e4m3_format = {4, 3, false};

}  // namespace turnout::probe
