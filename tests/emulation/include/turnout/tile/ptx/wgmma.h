// Stands in for the header of the same name under include/, which has the contracts.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::emulation {

enum class Element : uint8_t { bf16, f16, e4m3, s8 };

template <class T>
inline constexpr Element element_of = tile::same_type<T, tile::bf16>   ? Element::bf16
                                      : tile::same_type<T, tile::f16>  ? Element::f16
                                      : tile::same_type<T, tile::e4m3> ? Element::e4m3
                                                                       : Element::s8;

/// The instruction's flag for a transposed operand travels in a reserved bit of its descriptor.
inline constexpr uint64_t rows_are_k = uint64_t{1} << 61;

void start_wgmma(Element element, int width, void* d, uint64_t a, uint64_t b, bool accumulate);
void start_wgmma(Element element, int width, void* d, const tile::Quad& a, uint64_t b,
                 bool accumulate);
void wait_for_wgmma(int pending_groups);

}  // namespace turnout::emulation

namespace turnout::tile::ptx {

void wgmma_fence();
void wgmma_commit();

template <int Pending>
void wgmma_wait() {
  emulation::wait_for_wgmma(Pending);
}

template <int Width>
struct Wgmma {
  static_assert(Width == 8 || (Width % 16 == 0 && Width >= 16 && Width <= 256));

  template <class T, bool RowsAreK = false>
  static void run(typename T::Sum* d, uint64_t a, uint64_t b, bool accumulate) {
    emulation::start_wgmma(emulation::element_of<T>, Width, d, a,
                           b | (RowsAreK ? emulation::rows_are_k : 0), accumulate);
  }

  template <class T, bool RowsAreK = false>
  static void run(typename T::Sum* d, const Quad& a, uint64_t b, bool accumulate) {
    emulation::start_wgmma(emulation::element_of<T>, Width, d, a,
                           b | (RowsAreK ? emulation::rows_are_k : 0), accumulate);
  }
};

}  // namespace turnout::tile::ptx
