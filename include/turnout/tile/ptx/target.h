// What the code is being compiled for. The wrappers need compute capability 8.0, unless they say
// otherwise. Those of TMA, wgmma and clusters are for sm_90a alone.
#pragma once

#include "turnout/tile/types.h"

namespace turnout::tile::ptx {

/// Later chips have TMA too, but it has run on none of them.
TURNOUT_DEVICE constexpr bool has_tma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  return true;
#else
  return false;
#endif
}

/// Whether there are tensor cores for E4M3, and a conversion to it.
TURNOUT_DEVICE constexpr bool has_fp8() {
#if __CUDA_ARCH__ >= 890
  return true;
#else
  return false;
#endif
}

}  // namespace turnout::tile::ptx
