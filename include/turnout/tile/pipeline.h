// A pipeline: a circular buffer of stages in shared memory, which one warpgroup fills while others
// use it.
#pragma once

#include "turnout/tile/detail/pipeline_state.h"
#include "turnout/tile/detail/window.h"

namespace turnout::tile {

/// Lies in shared memory. A `Stage` is a SharedTile or a struct of them.
template <class Stage, int Stages>
struct Pipeline {
  static_assert(Stages >= 1 && Stages <= 64, "a Pipeline has 1 to 64 stages");

  /// Every thread of the block, once, before any other use. Each of `consumers` warpgroups will
  /// take every stage. Syncs the block.
  TURNOUT_DEVICE void initialize(int consumers) {
    constexpr int warps = warpgroup_threads / warp_threads;
    const int thread = static_cast<int>(threadIdx.x);
    if (thread < Stages) state().initialize(thread, warps, consumers * warps);
    block::sync();
  }

  TURNOUT_DEVICE detail::PipelineState state() const {
    return detail::PipelineState(ptx::shared_address(barriers), Stages);
  }

  Stage stages[Stages];
  alignas(16) uint8_t barriers[Stages * detail::stage_barrier_bytes];
};

/// The warpgroup that fills a pipeline: `acquire`, any number of `load_async`, `commit`.
template <class Stage, int Stages>
class Producer {
 public:
  TURNOUT_DEVICE explicit Producer(Pipeline<Stage, Stages>& pipeline)
      : pipeline_(pipeline), state_(pipeline.state()) {}
  Producer(const Producer&) = delete;
  Producer& operator=(const Producer&) = delete;

  /// A thread must outlive its copies.
  TURNOUT_DEVICE ~Producer() { ptx::cp_async_wait_all(); }

  /// Waits until every consumer has released the next stage.
  TURNOUT_DEVICE Stage& acquire() {
    state_.wait_until_empty();
    return pipeline_.stages[state_.stage()];
  }

  /// Does not wait. Consumers get the stage once its loads have landed.
  TURNOUT_DEVICE void commit() {
    if (copied_) ptx::cp_async_expect(state_.full());
    copied_ = false;
    ptx::warp_sync();
    ptx::mbarrier_arrive(state_.full(), ptx::elect_one());
    state_.advance();
  }

  /// For `load_async`.
  TURNOUT_DEVICE SharedAddress barrier() const { return state_.full(); }
  TURNOUT_DEVICE void note_copies() { copied_ = true; }

 private:
  Pipeline<Stage, Stages>& pipeline_;
  detail::PipelineState state_;
  bool copied_ = false;
};

/// A warpgroup that takes a pipeline's stages in order. It may hold several at once.
template <class Stage, int Stages>
class Consumer {
 public:
  TURNOUT_DEVICE explicit Consumer(Pipeline<Stage, Stages>& pipeline)
      : pipeline_(pipeline), next_(pipeline.state()), oldest_(pipeline.state()) {}
  Consumer(const Consumer&) = delete;
  Consumer& operator=(const Consumer&) = delete;

  /// Waits for the next stage.
  TURNOUT_DEVICE Stage& take() {
    next_.wait_until_full();
    // Loads with no descriptor write through the generic proxy, and wgmma reads through the other.
    ptx::fence_proxy_async();
    Stage& stage = pipeline_.stages[next_.stage()];
    next_.advance();
    return stage;
  }

  /// Gives back the oldest stage that it holds. Matmuls that read it must be complete.
  TURNOUT_DEVICE void release() {
    oldest_.advance();
    oldest_.release_previous();
  }

 private:
  Pipeline<Stage, Stages>& pipeline_;
  detail::PipelineState next_;
  detail::PipelineState oldest_;
};

namespace warpgroup {

/// Starts to fill a tile of the acquired stage, with no descriptor. The copy is asynchronous if the
/// tile's rows start on multiples of 16 bytes; otherwise it is slow, but right.
template <class T, int Rows, int Columns, class U, int... Extents, class Stage, int Stages>
TURNOUT_DEVICE void load_async(SharedTile<T, Rows, Columns>& to, const Global<U, Extents...>& from,
                               Index at, Producer<Stage, Stages>& producer) {
  detail::start_copies(to, from, at);
  producer.note_copies();
}

}  // namespace warpgroup
}  // namespace turnout::tile
