// Where a math warpgroup finds its operands in the ring.
#pragma once

#include "cuda/formats/policy.h"
#include "cuda/sm90/params.h"
#include "cuda/sm90/stages.cuh"
#include "turnout/tile/ptx/shared.h"
#include "turnout/tile/register_tile.h"
#include "turnout/tile/shared_tile.h"

namespace turnout::cuda {

template <class Policy, class Schedule>
class StageReader {
 public:
  TURNOUT_DEVICE StageReader(const GemmParams& params, tile::SharedAddress base,
                             Stages<Policy, Schedule>& ring, int warpgroup, int thread)
      : params_(params), base_(base), ring_(ring), warpgroup_(warpgroup), thread_(thread) {}

 protected:
  using Element = typename Policy::Element;
  using Block = typename Policy::Block;
  static constexpr int panels = Schedule::panels;
  static constexpr int steps = Policy::slabs * tile::slab_steps;

  TURNOUT_DEVICE Block block_of(int panel) const {
    const int offset = params_.shared.weights.at(ring_.stage()) +
                       (warpgroup_ * panels + panel) * params_.shared.panel_stride;
    return Block(base_ + offset, params_.weights.groups, thread_);
  }

  TURNOUT_DEVICE tile::Descriptor<Element> tokens(int step, int first = 0) const {
    const int offset = params_.shared.tokens.at(ring_.stage()) +
                       step / tile::slab_steps * params_.shared.slab_stride +
                       first * tile::slab_bytes;
    return tile::SwizzledTile<Element>{within_block(base_) + offset}.step(step % tile::slab_steps);
  }

  /// This lane's address for `StepPair::read`.
  TURNOUT_DEVICE tile::SharedAddress token_part(int step) const {
    const int own = tile::SwizzledTile<Element>::offset(thread_ & 7, thread_ * 2 & 48);
    return base_ + params_.shared.tokens.at(ring_.stage()) +
           step / tile::slab_steps * params_.shared.slab_stride +
           (own ^ step % tile::slab_steps * tile::step_bytes);
  }

  const GemmParams& params_;
  tile::SharedAddress base_;
  Stages<Policy, Schedule>& ring_;
  int warpgroup_;
  int thread_;
};

}  // namespace turnout::cuda
