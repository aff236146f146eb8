// AMX's instructions in plain C++. Included ahead of isa/amx.cpp, it lets those kernels run on any
// CPU with AVX-512. It stops the program where hardware would fault on the tiles' shapes.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "core/numbers.h"
#include "cpu/isa/x86.h"
#include "cpu/kernels.h"

bool turnout::cpu::request_amx() { return true; }

namespace turnout::amx_model {

struct State {
  struct {
    uint8_t palette;
    uint8_t reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } config;
  uint8_t tiles[8][16][64];
};

inline thread_local State state;

inline void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "AMX would fault: %s\n", rule);
  std::abort();
}

inline void configure(const void* config) {
  state = {};
  std::memcpy(&state.config, config, sizeof(state.config));
  require(state.config.palette == 1, "the palette is 1");
  for (const uint8_t byte : state.config.reserved) require(byte == 0, "reserved bytes are 0");
  for (int tile = 0; tile < 16; ++tile) {
    require(state.config.rows[tile] <= (tile < 8 ? 16 : 0), "8 tiles have up to 16 rows");
    require(state.config.row_bytes[tile] <= (tile < 8 ? 64 : 0), "a row has up to 64 bytes");
  }
}

inline int rows(int tile) {
  require(state.config.rows[tile] > 0, "a tile is configured before its use");
  return state.config.rows[tile];
}

inline void load(int tile, const void* source, int64_t stride) {
  for (int r = 0; r < rows(tile); ++r) {
    std::memcpy(state.tiles[tile][r], static_cast<const char*>(source) + r * stride,
                state.config.row_bytes[tile]);
  }
}

inline void store(int tile, void* target, int64_t stride) {
  for (int r = 0; r < rows(tile); ++r) {
    std::memcpy(static_cast<char*>(target) + r * stride, state.tiles[tile][r],
                state.config.row_bytes[tile]);
  }
}

/// `multiply(a, b)` takes the four bytes of one lane from each side.
template <class Sum, class Multiply>
void dot(int target, int a, int b, const Multiply& multiply) {
  const uint16_t* row_bytes = state.config.row_bytes;
  require(
      rows(target) == rows(a) && row_bytes[target] == row_bytes[b] && row_bytes[a] == rows(b) * 4,
      "the shapes of the three tiles agree");
  for (int r = 0; r < rows(target); ++r) {
    for (int lane = 0; lane < row_bytes[target]; lane += 4) {
      Sum sum;
      std::memcpy(&sum, &state.tiles[target][r][lane], 4);
      for (int k = 0; k < rows(b); ++k)
        sum += multiply(&state.tiles[a][r][k * 4], &state.tiles[b][k][lane]);
      std::memcpy(&state.tiles[target][r][lane], &sum, 4);
    }
  }
}

inline int signed_by_unsigned(const uint8_t* a, const uint8_t* b) {
  int sum = 0;
  for (int i = 0; i < 4; ++i) sum += static_cast<int8_t>(a[i]) * b[i];
  return sum;
}

inline int signed_by_signed(const uint8_t* a, const uint8_t* b) {
  int sum = 0;
  for (int i = 0; i < 4; ++i) sum += static_cast<int8_t>(a[i]) * static_cast<int8_t>(b[i]);
  return sum;
}

inline float bf16_pairs(const uint8_t* a, const uint8_t* b) {
  const auto at = [](const uint8_t* p) {
    return bf16_to_float(static_cast<uint16_t>(p[0] | p[1] << 8));
  };
  return at(a) * at(b) + at(a + 2) * at(b + 2);
}

}  // namespace turnout::amx_model

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbsud
#undef _tile_dpbssd
#undef _tile_dpbf16ps
#define _tile_loadconfig amx_model::configure
#define _tile_release() (amx_model::state = {})
#define _tile_loadd amx_model::load
#define _tile_stored amx_model::store
#define _tile_zero(tile) \
  std::memset(amx_model::state.tiles[tile], 0, sizeof(amx_model::state.tiles[0]))
#define _tile_dpbsud(...) amx_model::dot<uint32_t>(__VA_ARGS__, amx_model::signed_by_unsigned)
#define _tile_dpbssd(...) amx_model::dot<uint32_t>(__VA_ARGS__, amx_model::signed_by_signed)
#define _tile_dpbf16ps(...) amx_model::dot<float>(__VA_ARGS__, amx_model::bf16_pairs)
