// A warp's product of one block of weights and some tokens, by mma.sync. The GEMM at every width
// and the decode kernel all take these steps in this order, which makes the layer batch-invariant.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/formats/dequantizer.cuh"

namespace turnout::cuda::sm80 {

/// The accumulators of a panel, which are FP32 where partial sums are promoted.
template <class Policy, int Width>
using Sums = Accumulator<
    std::conditional_t<Policy::promote_steps == 0, typename Policy::Element::Sum, float>, Width>;

/// A partial sum of integers starts as the bits of 1.5 * 2^23, so that it ends as a float's. A
/// conversion would take up to eight times as long as the subtraction. No sum reaches 2^22.
template <class Sum>
struct Partial {
  static constexpr bool is_integer = tile::same_type<Sum, int32_t>;
  static constexpr Sum start = is_integer ? 0x4B400000 : 0;

  Sum value[4] = {start, start, start, start};

  TURNOUT_DEVICE float at(int i) const {
    if constexpr (is_integer) {
      return __uint_as_float(static_cast<uint32_t>(value[i])) - 0x1.8p23F;
    } else {
      return value[i];
    }
  }
};

/// Whether an ldmatrix gives one step of sixteen tokens, and not two steps of eight. ptxas goes
/// through all tokens for each step, so it would hold every token's second step in registers.
template <class Policy, int Width>
inline constexpr bool reads_by_step = Width % 16 == 0 && Policy::promote_steps <= 1;

/// Some consecutive steps of each panel's weights, dequantized once for all tokens.
template <class Policy, int Panels>
class Batch {
  using Element = typename Policy::Element;
  static constexpr bool promotes = Policy::promote_steps > 0;

 public:
  /// The steps of one partial sum.
  static constexpr int run_steps = promotes ? Policy::promote_steps : 1;
  /// One load from shared memory has the codes of two steps.
  static constexpr int steps = std::max(run_steps, 2);

  TURNOUT_DEVICE Batch(const typename Policy::Block* blocks, int first_step)
      : first_step_(first_step) {
#pragma unroll
    for (int i = 0; i < Panels * steps; ++i) {
      const int panel = i % Panels;
      const int step = i / Panels;
      weights_[panel][step] = blocks[panel].operand(first_step + step);
      if constexpr (promotes) {
        if (step % run_steps == 0) scales_[panel][step] = blocks[panel].scale(first_step + step);
      }
    }
  }

  /// Adds the run from `step` on, for a group of eight tokens. `words` has two for each step.
  template <class Acc, class Tokens>
  TURNOUT_DEVICE void add_run(Acc* sums, const uint32_t* words, const Tokens& tokens, int group,
                              int step) const {
    tile::FloatPair columns = {1.0F, 1.0F};
    if constexpr (Policy::has_block_scales)
      columns = tokens.scales(group, (first_step_ + step) / run_steps);
#pragma unroll
    for (int panel = 0; panel < Panels; ++panel) {
      auto* const own = sums[panel].value + 4 * group;
      if constexpr (promotes) {
        Partial<typename Element::Sum> partial;
        multiply(partial.value, weights_[panel] + step, words);
        const tile::FloatPair rows = scales_[panel][step];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float row = i < 2 ? rows.low : rows.high;
          own[i] = fmaf(partial.at(i), row * (i % 2 == 0 ? columns.low : columns.high), own[i]);
        }
      } else {
        multiply(own, weights_[panel] + step, words);
      }
    }
  }

 private:
  static TURNOUT_DEVICE void multiply(typename Element::Sum* to, const Fragment<Element>* weights,
                                      const uint32_t* words) {
#pragma unroll
    for (int i = 0; i < run_steps; ++i)
      ptx::mma<Element>(to, weights[i].registers, words[2 * i], words[2 * i + 1]);
  }

  int first_step_;
  Fragment<Element> weights_[Panels][steps];
  tile::FloatPair scales_[Panels][steps];  ///< At the first step of each run.
};

/// Keeps the loads of tokens at most `Ahead` turns before the products. Left alone, ptxas loads as
/// far ahead as registers allow, and often a little further, so that it spills. It respects only
/// dependencies, so a load's address takes an earlier sum and'ed with a zero that it cannot see.
template <int Ahead>
class Throttle {
 public:
  TURNOUT_DEVICE explicit Throttle(uint32_t zero) : zero_(zero) {}

  TURNOUT_DEVICE uint32_t offset(int turn) const { return Ahead > 0 ? offsets_[turn % slots] : 0; }

  /// Makes a later turn wait for `Count` sums of each panel, from `first` on.
  template <int Panels, int Count, class Acc>
  TURNOUT_DEVICE void finish(int turn, const Acc* sums, int first) {
    uint32_t& offset = offsets_[turn % slots];
    offset = zero_;
#pragma unroll
    for (int i = 0; i < Panels * Count; ++i)
      offset &= __builtin_bit_cast(uint32_t, sums[i / Count].value[first + i % Count]);
  }

 private:
  static constexpr int slots = Ahead > 0 ? Ahead : 1;

  uint32_t zero_;
  uint32_t offsets_[slots] = {};
};

/// Adds a block of each panel to its `sums`. `tokens.read(group, step, zero)` is the ldmatrix that
/// starts there, and `tokens.scales(group, run)` gives the scales of the thread's two tokens.
template <class Policy, int Width, int Panels, class Acc, class Tokens>
TURNOUT_DEVICE void add_block(Acc* sums, const typename Policy::Block* blocks, const Tokens& tokens,
                              uint32_t hidden_zero = 0) {
  using Weights = Batch<Policy, Panels>;
  constexpr bool by_step = reads_by_step<Policy, Width>;
  // A turn is one step of two groups of tokens, or all of a batch's steps of one.
  constexpr int step_turns = Width / (by_step ? 16 : 8);
  constexpr int batch_turns = by_step ? Weights::steps * step_turns : step_turns;
  // Compute capability 10 widens E4M3 operands to FP16, in twice the registers.
  constexpr bool is_fp8 = tile::same_type<typename Policy::Element, tile::e4m3>;
  constexpr int ahead = Policy::promote_steps == 0 ? (Panels == 1 ? 0 : 4) : (is_fp8 ? 1 : 2);
  Throttle<ahead> throttle(hidden_zero);
#pragma unroll
  for (int batch = 0; batch < Policy::slabs * slab_steps / Weights::steps; ++batch) {
    const int first = batch * Weights::steps;
    const Weights weights(blocks, first);
#pragma unroll
    for (int i = 0; i < batch_turns; ++i) {
      const int turn = batch * batch_turns + i;
      const int group = i % step_turns * (by_step ? 2 : 1);
      if constexpr (by_step) {
        const int step = i / step_turns;
        const tile::Quad quad = tokens.read(group, first + step, throttle.offset(turn));
        weights.add_run(sums, quad.word, tokens, group, step);
        weights.add_run(sums, quad.word + 2, tokens, group + 1, step);
      } else {
        uint32_t words[2 * Weights::steps];
#pragma unroll
        for (int step = 0; step < Weights::steps; step += 2) {
          const tile::Quad quad = tokens.read(group, first + step, throttle.offset(turn));
#pragma unroll
          for (int word = 0; word < 4; ++word) words[2 * step + word] = quad.word[word];
        }
#pragma unroll
        for (int step = 0; step < Weights::steps; step += Weights::run_steps)
          weights.add_run(sums, words + 2 * step, tokens, group, step);
      }
      // Products finish in order, but a promotion may be put off until its partial sums spill.
      if constexpr (Policy::promote_steps == 0) {
        throttle.template finish<1, 1>(turn, sums + Panels - 1, 4 * (by_step ? group + 1 : group));
      } else {
        throttle.template finish<Panels, by_step ? 8 : 4>(turn, sums, 4 * group);
      }
    }
  }
}

}  // namespace turnout::cuda::sm80
