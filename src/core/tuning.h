// Private: lets tests and tuning sweeps override what the back ends would choose. No override
// changes a result's bits, apart from the CPU's instruction set.
#pragma once

#include <string>
#include <string_view>

namespace turnout {

/// Zero leaves a choice to the rule.
struct GemmTuning {
  int schedule = 0;  ///< 1 streaming, 2 wide, 3 unswapped where it is possible
  int warpgroups = 0;
  int width = 0;
  int stages = 0;
  int blocks_per_sm = 0;
  int band = 0;
};

struct Tuning {
  GemmTuning up;  ///< Also the products of `linear`.
  GemmTuning down;
  int plan_chunk_tokens = 0;
  int pairs = 0;     ///< 1 single blocks, 2 pairs where that is possible
  int input = 0;     ///< 1 gathered by the up product, 2 packed before it
  int launches = 0;  ///< 1 a chain, 2 the decode kernel where it is possible
  int decode_blocks = 0;
  int decode_stages = 0;  ///< At most.
  std::string cpu_isa;
};

/// The calling thread's overrides.
const Tuning& tuning();

/// Replaces them, from text such as "up.schedule=2 down.width=64 cpu_isa=avx2". Empty text clears
/// them. Throws ValueError for an unknown name.
void set_tuning(std::string_view text);

}  // namespace turnout
