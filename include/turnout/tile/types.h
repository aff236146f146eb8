// The vocabulary of the tile layer. The layer is not yet a public interface and is not installed.
#pragma once

#include <cstdint>

#define TURNOUT_DEVICE __device__ __forceinline__
/// For lambdas in kernels: one that stays a call puts its captures in local memory.
#define TURNOUT_INLINED __attribute__((always_inline))

namespace turnout::tile {

inline constexpr int warp_threads = 32;
inline constexpr int warpgroup_threads = 128;
inline constexpr int slab_bytes = 128;  ///< The length of a row of a tile in shared memory.
inline constexpr int ring_bytes_per_stage = 16;  ///< A stage's two barriers.

/// Element types of the tensor cores. Values travel packed in 32-bit registers.
struct bf16 {
  static constexpr int bytes = 2;
  using Sum = float;
};
struct f16 {
  static constexpr int bytes = 2;
  using Sum = float;
};
struct e4m3 {
  static constexpr int bytes = 1;
  using Sum = float;
};
struct s8 {
  static constexpr int bytes = 1;
  using Sum = int32_t;
};

template <class A, class B>
inline constexpr bool same_type = false;
template <class A>
inline constexpr bool same_type<A, A> = true;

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

/// A matrix in global memory. `data` and `stride_bytes` are multiples of 16. Bytes past `row_bytes`
/// load as zeros.
struct GlobalRows {
  const uint8_t* data;
  int32_t stride_bytes;
  int32_t row_bytes;
};

/// The driver's opaque description of a tensor, for tensor copies.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

/// How long L2 should keep what a copy reads.
enum class Eviction : uint64_t {
  normal = 0x1000000000000000,
  first = 0x12F0000000000000,
};

}  // namespace turnout::tile
