// Stands in for the header of the same name under include/, which has the contracts.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::emulation {

uint32_t shuffle_bits(uint32_t bits, int source);
void set_registers(int registers);

template <int Registers>
inline constexpr bool is_register_count = Registers >= 24 && Registers <= 256 && Registers % 8 == 0;

}  // namespace turnout::emulation

namespace turnout::tile::ptx {

inline constexpr uint32_t all_lanes = 0xFFFFFFFFU;

void warp_sync();

template <class T>
T shuffle(T value, int source) {
  const uint32_t bits = emulation::shuffle_bits(__builtin_bit_cast(uint32_t, value), source);
  return __builtin_bit_cast(T, bits);
}

uint32_t ballot(bool vote);
uint32_t match(int value);
uint32_t warp_max(uint32_t value);
uint32_t warp_min(uint32_t value);
bool elect_one();

template <int Registers>
void shrink_registers() {
  static_assert(emulation::is_register_count<Registers>);
  emulation::set_registers(Registers);
}

template <int Registers>
void grow_registers() {
  static_assert(emulation::is_register_count<Registers>);
  emulation::set_registers(Registers);
}

}  // namespace turnout::tile::ptx
