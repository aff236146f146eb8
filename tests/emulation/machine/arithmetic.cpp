// Packed arithmetic and conversions. Where a result is NaN, it has the GPU's bits: all but the
// sign.
#include "turnout/tile/ptx/arithmetic.h"

#include <algorithm>
#include <cmath>

#include "core/numbers.h"

namespace turnout::tile::ptx {
namespace {

float float_nan() { return bits_to_float(0x7FFFFFFF); }

template <class T>
float widen(uint32_t bits) {
  const auto code = static_cast<uint16_t>(bits);
  return same_type<T, bf16> ? bf16_to_float(code) : fp16_to_float(code);
}

template <class T>
uint32_t narrow(float value) {
  if (std::isnan(value)) return 0x7FFF;
  return same_type<T, bf16> ? float_to_bf16(value) : float_to_fp16(value);
}

uint32_t narrow_e4m3(float value) { return std::isnan(value) ? 0x7F : float_to_e4m3(value); }

float canonical(float value) { return std::isnan(value) ? float_nan() : value; }

// An inexact sum gets an odd last bit, so that narrowing it later rounds as if only once.
float sum_rounded_to_odd(double a, double b) {
  const double sum = a + b;
  const auto near = static_cast<float>(sum);
  const double lost = std::abs(a) > std::abs(b) ? (a - sum) + b : (b - sum) + a;
  const double rest = (sum - near) + lost;
  if (!std::isfinite(near) || rest == 0 || float_to_bits(near) % 2 == 1) return near;
  return std::nextafter(near, rest > 0 ? HUGE_VALF : -HUGE_VALF);
}

float flush(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.0F, value) : canonical(value);
}

}  // namespace

uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = bytes >> (selector & 7) * 8 & 0xFF;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

// A float has over twice the precision of either type, so rounding through it does no harm.
template <class T>
uint32_t subtract_pair(uint32_t a, uint32_t b) {
  return narrow_pair<T>(widen<T>(a) - widen<T>(b), widen<T>(a >> 16) - widen<T>(b >> 16));
}

template <class T>
uint32_t multiply_pair(uint32_t a, uint32_t b) {
  return narrow_pair<T>(widen<T>(a) * widen<T>(b), widen<T>(a >> 16) * widen<T>(b >> 16));
}

template <class T>
uint32_t multiply_add_pair(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const double product = double{widen<T>(a >> shift)} * widen<T>(b >> shift);
    return narrow<T>(sum_rounded_to_odd(product, widen<T>(c >> shift)));
  };
  return half(0) | half(16) << 16;
}

template <class T>
uint32_t narrow_pair(float low, float high) {
  return narrow<T>(low) | narrow<T>(high) << 16;
}

template <class T>
FloatPair widen_pair(uint32_t pair) {
  const FloatPair wide = {widen<T>(pair), widen<T>(pair >> 16)};
  // bf16 is only shifted, so its NaNs keep their bits.
  return same_type<T, bf16> ? wide : FloatPair{canonical(wide.low), canonical(wide.high)};
}

template uint32_t subtract_pair<bf16>(uint32_t, uint32_t);
template uint32_t subtract_pair<f16>(uint32_t, uint32_t);
template uint32_t multiply_pair<bf16>(uint32_t, uint32_t);
template uint32_t multiply_pair<f16>(uint32_t, uint32_t);
template uint32_t multiply_add_pair<bf16>(uint32_t, uint32_t, uint32_t);
template uint32_t multiply_add_pair<f16>(uint32_t, uint32_t, uint32_t);
template uint32_t narrow_pair<bf16>(float, float);
template uint32_t narrow_pair<f16>(float, float);
template FloatPair widen_pair<bf16>(uint32_t);
template FloatPair widen_pair<f16>(uint32_t);

uint32_t narrow_e4m3_pair(float low, float high) {
  return narrow_e4m3(low) | narrow_e4m3(high) << 8;
}

uint32_t widen_e4m3_pair(uint16_t codes) {
  return narrow_pair<f16>(e4m3_to_float(codes & 0xFF), e4m3_to_float(codes >> 8));
}

int narrow_s8(float value) {
  if (std::isnan(value)) return 0;
  return static_cast<int>(std::nearbyint(std::clamp(value, -128.0F, 127.0F)));
}

// Negative zero is the smaller zero.
float min_nan(float a, float b) {
  if (std::isnan(a) || std::isnan(b)) return float_nan();
  return a < b || (a == b && std::signbit(a)) ? a : b;
}

float max_nan(float a, float b) {
  if (std::isnan(a) || std::isnan(b)) return float_nan();
  return a > b || (a == b && !std::signbit(a)) ? a : b;
}

float exp2_approx(float value) { return flush(std::exp2(flush(value))); }

float reciprocal_approx(float value) { return flush(1.0F / flush(value)); }

}  // namespace turnout::tile::ptx
