// Products of unpacked 16-bit weights and a few tokens, by each warp on its own.
//
// With wgmma, a lone warpgroup falls behind its SM's share of the memory bandwidth. `mma` gives the
// same bits, and the compiler weaves it into the unpacking.
#pragma once

#include "turnout/tile/ptx/mma.h"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/register_tile.h"

namespace turnout::cuda {

namespace ptx = tile::ptx;

template <class Policy>
inline constexpr bool multiplies_by_warp = Policy::in_registers&& Policy::Element::bytes == 2;

/// The operands of two consecutive steps. `= {}` makes steps that add nothing.
template <class Element, int Width>
struct StepPair {
  tile::Fragment<Element> weights[2];
  tile::Quad tokens[Width / 8];

  /// Lane 8p + t gives the address of the steps' 16-byte part p of token t. Further groups of
  /// eight tokens follow as in a SwizzledTile.
  template <class Block>
  TURNOUT_DEVICE void read(const Block& block, int first_step, tile::SharedAddress token_part) {
#pragma unroll
    for (int group = 0; group < Width / 8; ++group) {
      tokens[group] = ptx::ldmatrix(token_part + group * 8 * tile::slab_bytes);
    }
    weights[0] = block.operand(first_step);
    weights[1] = block.operand(first_step + 1);
  }

  template <int Columns>
  TURNOUT_DEVICE void add_to(tile::SumTile<float, Columns>& sums) const {
#pragma unroll
    for (int i = 0; i < Width / 4; ++i) {
      const int step = i / (Width / 8);
      const int group = i % (Width / 8);
      ptx::mma<Element>(sums.value + 4 * group, weights[step].registers,
                        tokens[group].word[2 * step], tokens[group].word[2 * step + 1]);
    }
  }
};

}  // namespace turnout::cuda
