// Conversions between the element types.
#pragma once

#include "turnout/tile/ptx/arithmetic.h"
#include "turnout/tile/types.h"

namespace turnout::tile {

/// Goes through float and rounds to nearest even. e4m3, s8 and int32_t saturate, and the last two
/// turn NaN into zero.
template <class To, class From>
TURNOUT_DEVICE To convert(From value) {
  static_assert(detail::is_element<To> && detail::is_element<From>,
                "convert takes float, int32_t, bf16, f16, e4m3 or s8");
  if constexpr (same_type<To, From>) {
    return value;
  } else if constexpr (same_type<From, int32_t>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (same_type<From, s8>) {
    return convert<To>(int32_t{value.bits});
  } else if constexpr (same_type<From, e4m3>) {
    return convert<To>(ptx::widen_pair<f16>(ptx::widen_e4m3_pair(value.bits)).low);
  } else if constexpr (detail::is_half<From>) {
    return convert<To>(ptx::widen_pair<From>(value.bits).low);
  } else if constexpr (same_type<To, int32_t>) {
    return __float2int_rn(value);
  } else if constexpr (same_type<To, s8>) {
    return {static_cast<int8_t>(ptx::narrow_s8(value))};
  } else if constexpr (same_type<To, e4m3>) {
    return {static_cast<uint8_t>(ptx::narrow_e4m3_pair(value, 0.0F))};
  } else if constexpr (detail::is_half<To>) {
    return {static_cast<uint16_t>(ptx::narrow_pair<To>(value, 0.0F))};
  } else {
    return {};
  }
}

namespace detail {

/// Two neighbours in a row, which move as one access.
template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T low;
  T high;
};

template <class To, class From>
TURNOUT_DEVICE Pair<To> convert_pair(Pair<From> pair) {
  if constexpr (is_half<To> && same_type<From, float>) {
    return __builtin_bit_cast(Pair<To>, ptx::narrow_pair<To>(pair.low, pair.high));
  } else {
    return {convert<To>(pair.low), convert<To>(pair.high)};
  }
}

}  // namespace detail
}  // namespace turnout::tile
