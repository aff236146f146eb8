// The GPU that is emulated.
#pragma once

#include <cstdint>

#include "machine/fault.h"
#include "turnout/tile/ptx/target.h"

namespace turnout::emulation {

struct Card {
  int capability = 90;
  int sm_count = 3;
  uint32_t cta_shared_bytes = 227 * 1024;
};

inline Card card;

inline void require(bool has_it, const char* instruction) {
  if (!has_it)
    fault("compute capability ", card.capability / 10, ".", card.capability % 10, " may not use ",
          instruction);
}

}  // namespace turnout::emulation
