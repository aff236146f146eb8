// The CPU's side of core/training.h.
#pragma once

#include "core/training.h"
#include "cpu/layout.h"
#include "cpu/rows.h"

namespace turnout::cpu {

class CpuTraining final : public TrainingBackend {
 public:
  GateOrder gate_order() const override { return {.run = half_channels, .gate_first = false}; }
  void router(const LinearCall& call, const Scratch& scratch) const override;
  void transposed_linear(const TransposedCall& call, const Scratch& scratch) const override;
  void low_rank(const LowRankCall& call, const Scratch& scratch) const override;
  void outer(const OuterCall& call, const Scratch& scratch) const override;
  void activation_gradient(const ActivationGradientCall& call,
                           const Scratch& scratch) const override;
  void sum_routes(const SumCall& call, const Scratch& scratch) const override;
  void adapted_experts(const AdaptedCall& call, const Scratch& scratch) const override;
};

inline float* floats_of(const TensorView& matrix, int64_t row) {
  return static_cast<float*>(matrix.data) + row * matrix.strides[0];
}

inline int64_t source_row(const GatheredRows& rows, int64_t row) {
  return rows.gather.present() ? load_integer(rows.gather, row) : row;
}

}  // namespace turnout::cpu
