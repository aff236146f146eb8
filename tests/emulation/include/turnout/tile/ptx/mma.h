// Stands in for the header of the same name under include/, which has the contracts.
#pragma once

#include "turnout/tile/ptx/wgmma.h"
#include "turnout/tile/types.h"

namespace turnout::emulation {

void run_mma(Element element, void* d, const tile::Quad& a, uint32_t b_low, uint32_t b_high);

}  // namespace turnout::emulation

namespace turnout::tile::ptx {

template <class T>
void mma(typename T::Sum* d, const Quad& a, uint32_t b_low, uint32_t b_high) {
  emulation::run_mma(emulation::element_of<T>, d, a, b_low, b_high);
}

}  // namespace turnout::tile::ptx
