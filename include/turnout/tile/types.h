// The vocabulary of the tile layer. docs/tile.md lists the names that are promised.
#pragma once

#ifndef __CUDACC_RTC__
#include <cstdint>
#endif

#define TURNOUT_DEVICE __device__ __forceinline__
/// For lambdas in kernels: one that stays a call puts its captures in local memory.
#define TURNOUT_INLINED __attribute__((always_inline))

namespace turnout::tile {

#ifdef __CUDACC_RTC__
// NVRTC has no standard library. These are the types that CCCL's headers choose there.
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;
#endif

inline constexpr int warp_threads = 32;
inline constexpr int warpgroup_threads = 128;
inline constexpr int slab_bytes = 128;  ///< The length of a row of a tile in shared memory.

/// Element types of the tensor cores. They hold bits; `convert` gives them a value.
struct bf16 {
  static constexpr int bytes = 2;
  using Sum = float;
  uint16_t bits;
};
struct f16 {
  static constexpr int bytes = 2;
  using Sum = float;
  uint16_t bits;
};
struct e4m3 {
  static constexpr int bytes = 1;
  using Sum = float;
  uint8_t bits;
};
struct s8 {
  static constexpr int bytes = 1;
  using Sum = int32_t;
  int8_t bits;
};

template <class A, class B>
inline constexpr bool same_type = false;
template <class A>
inline constexpr bool same_type<A, A> = true;

namespace detail {

inline constexpr int stage_barrier_bytes = 16;  ///< The two mbarriers of a pipeline stage.

template <class T>
struct WithoutConst {
  using Type = T;
};
template <class T>
struct WithoutConst<const T> {
  using Type = T;
};
template <class T>
using Plain = typename WithoutConst<T>::Type;

template <class T>
inline constexpr bool is_half = same_type<T, bf16> || same_type<T, f16>;
template <class T>
inline constexpr bool is_operand = is_half<T> || same_type<T, e4m3> || same_type<T, s8>;
template <class T>
inline constexpr bool is_sum = same_type<T, float> || same_type<T, int32_t>;
template <class T>
inline constexpr bool is_element = is_operand<T> || is_sum<T>;

}  // namespace detail

/// A byte offset into the block's shared memory.
using SharedAddress = uint32_t;

/// Four registers that move as one 16-byte access.
struct alignas(16) Quad {
  uint32_t word[4];
};

struct alignas(8) FloatPair {
  float low;
  float high;
};

/// The driver's opaque description of a tensor, for TMA copies.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

/// How long L2 should keep what a copy reads.
enum class Eviction : uint64_t {
  normal = 0x1000000000000000,
  first = 0x12F0000000000000,
};

}  // namespace turnout::tile
