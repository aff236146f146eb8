// Matmuls of tiles on the tensor cores.
#pragma once

#include "turnout/tile/detail/registers.h"
#include "turnout/tile/detail/wgmma.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::tile {

namespace detail {

template <class Tile>
struct Transposed {
  using Element = typename Tile::Element;
  static constexpr int rows = Tile::columns;
  static constexpr int columns = Tile::rows;

  const Tile& tile;
};

template <class T>
inline constexpr bool is_shared_tile = false;
template <class T, int Rows, int Columns>
inline constexpr bool is_shared_tile<SharedTile<T, Rows, Columns>> = true;

template <class T>
inline constexpr bool is_transposed = false;
template <class Tile>
inline constexpr bool is_transposed<Transposed<Tile>> = true;

/// The part of each row that wgmma number `step` takes.
template <class T, int Rows, int Columns>
TURNOUT_DEVICE Descriptor<T> step_of(const SharedTile<T, Rows, Columns>& tile, int step) {
  return tile.slab(step / slab_steps).step(step % slab_steps);
}

template <class T, int Columns>
TURNOUT_DEVICE const Fragment<T>& step_of(const RegisterTile<T, Columns>& tile, int step) {
  return tile.step[step];
}

template <class T>
TURNOUT_DEVICE uint64_t bits_of(Descriptor<T> descriptor) {
  return descriptor.bits;
}

template <class T>
TURNOUT_DEVICE const Quad& bits_of(const Fragment<T>& fragment) {
  return fragment.registers;
}

/// Says what is wrong with a matmul, if anything. Each message stands alone.
template <class Sum, int Columns, class A, class B>
TURNOUT_DEVICE constexpr bool check_product() {
  constexpr bool a_placed = is_shared_tile<A> || is_register_tile<A>;
  constexpr bool b_placed = is_shared_tile<B> || is_transposed<B>;
  static_assert(a_placed, "matmul: a is a SharedTile or a RegisterTile");
  static_assert(b_placed, "matmul: b is a SharedTile or transposed(one)");
  if constexpr (a_placed && b_placed) {
    using T = typename A::Element;
    constexpr bool typed = is_operand<T> && same_type<T, typename B::Element>;
    constexpr bool summed = !typed || same_type<Sum, int32_t> == same_type<T, s8>;
    constexpr bool laid_out = !typed || is_transposed<B> || is_half<T>;
    constexpr bool width = Columns == 8 || (Columns % 16 == 0 && Columns <= 256);
    static_assert(typed, "matmul: a and b are both bf16, f16, e4m3 or s8");
    static_assert(summed && is_sum<Sum>, "matmul: sums are float, or int32_t for s8");
    static_assert(laid_out, "matmul: an 8-bit b must be stored [columns, k] and transposed");
    static_assert(A::rows == 64, "matmul: a needs 64 rows");
    static_assert(A::columns == B::rows, "matmul: a needs as many columns as b has rows");
    static_assert(B::columns == Columns, "matmul: b needs as many columns as the sums");
    static_assert(width, "matmul: the sums' columns are 8, or a multiple of 16 up to 256");
    return typed && summed && is_sum<Sum> && laid_out && width;
  } else {
    return false;
  }
}

}  // namespace detail

/// For `matmul`: a tile stored [columns, k], as the weights of a linear layer are.
template <class T, int Rows, int Columns>
TURNOUT_DEVICE auto transposed(const SharedTile<T, Rows, Columns>& tile) {
  return detail::Transposed<SharedTile<T, Rows, Columns>>{tile};
}

namespace warpgroup {

/// Starts sums += a * b. Until a `wait_for_matmul` covers it, leave all three alone, except to
/// start further matmuls into the same sums.
template <class Sum, int Columns, class A, class B>
TURNOUT_DEVICE void matmul_async(RegisterTile<Sum, Columns>& sums, const A& a, const B& b) {
  if constexpr (detail::check_product<Sum, Columns, A, B>()) {
    using T = typename A::Element;
    detail::pin<Columns>(sums);
    if constexpr (detail::is_register_tile<A>) {
#pragma unroll
      for (auto& fragment : const_cast<A&>(a).step) detail::pin(fragment);
    }
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < A::columns * T::bytes / detail::step_bytes; ++step) {
      if constexpr (detail::is_transposed<B>) {
        detail::wgmma<Columns>(sums, detail::step_of(a, step), detail::step_of(b.tile, step));
      } else {
        // A step is 16 rows of b, whose slabs of 64 columns lie one after the other.
        const uint32_t start = b.slab(0).address + step * 16 * slab_bytes;
        const uint64_t rows =
            detail::descriptor_bits(start >> 4, B::rows * slab_bytes, 8 * slab_bytes, true);
        ptx::Wgmma<Columns>::template run<T, true>(
            sums.value, detail::bits_of(detail::step_of(a, step)), rows, true);
      }
    }
    ptx::wgmma_commit();
  }
}

/// Returns once all but the newest `Pending` matmuls are complete.
template <int Pending = 0, class Sum, int Columns>
TURNOUT_DEVICE void wait_for_matmul(RegisterTile<Sum, Columns>& sums) {
  ptx::wgmma_wait<Pending>();
  if constexpr (detail::is_sum<Sum>) detail::pin<Columns>(sums);
}

/// sums += a * b.
template <class Sum, int Columns, class A, class B>
TURNOUT_DEVICE void matmul(RegisterTile<Sum, Columns>& sums, const A& a, const B& b) {
  matmul_async(sums, a, b);
  wait_for_matmul(sums);
}

}  // namespace warpgroup
}  // namespace turnout::tile
