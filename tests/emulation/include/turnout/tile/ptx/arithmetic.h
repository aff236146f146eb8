// Stands in for the header of the same name under include/, which has the contracts.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

uint32_t permute(uint32_t low, uint32_t high, uint32_t selector);

inline uint32_t and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  return (value & mask) | bits;
}

template <int Half>
uint32_t repeat_half(uint32_t pair) {
  return (Half == 0 ? pair & 0xFFFFU : pair >> 16) * 0x10001U;
}

// Defined for bf16 and f16.
template <class T>
uint32_t subtract_pair(uint32_t a, uint32_t b);
template <class T>
uint32_t multiply_pair(uint32_t a, uint32_t b);
template <class T>
uint32_t multiply_add_pair(uint32_t a, uint32_t b, uint32_t c);
template <class T>
uint32_t narrow_pair(float low, float high);
template <class T>
FloatPair widen_pair(uint32_t pair);

uint32_t narrow_e4m3_pair(float low, float high);
uint32_t widen_e4m3_pair(uint16_t codes);
int narrow_s8(float value);
float min_nan(float a, float b);
float max_nan(float a, float b);
float exp2_approx(float value);
float reciprocal_approx(float value);

}  // namespace turnout::tile::ptx
