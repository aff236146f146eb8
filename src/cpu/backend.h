// The CPU back end. core/backend.h has the contracts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/backend.h"

namespace turnout::cpu {

class CpuBackend final : public Backend {
 public:
  std::string describe(Device) const override;
  const TrainingBackend& training() const override;
  bool reads_in_place(const PackedWeight&) const override { return true; }
  size_t packed_expert_bytes(const PackedWeight& weight) const override;
  size_t plan_workspace_bytes(int64_t, int64_t) const override { return 0; }
  void place_experts(const PackedWeight& packed) const override;
  void prepack(const PackedWeight& packed, const WeightView& weight, const WeightView* gate,
               const Resources& resources) const override;
  void unpack(const WeightView& weight, const WeightView* gate, const PackedWeight& packed,
              const Resources& resources) const override;
  void quantize(const WeightView& quantized, const TensorView& source,
                const Resources& resources) const override;
  void route(const TensorView& ids, const TensorView& weights, const TensorView& logits,
             const RouteOptions& options, const Resources& resources) const override;
  void address_routes(const AddressCall& call, const Resources& resources) const override;
  void pack_messages(const PackCall& call, const Resources& resources) const override;
  void combine(const CombineCall& call, const Resources& resources) const override;
  void plan(const Plan& out, const TensorView& ids, int64_t num_experts,
            const Resources&) const override;
  size_t linear_workspace_bytes(const TensorView& x, const PackedWeight& weight) const override;
  void linear(const LinearCall& call, const Resources& resources) const override;
  size_t layer_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k,
                               DType dtype) const override;
  bool overlaps_steps() const override { return true; }
  void layer(const WholeLayerCall& call) const override;
};

/// Fills `ids` and `weights`, each [top_k], for one row of `logits`.
void route_token(int32_t* ids, float* weights, const TensorView& logits, int64_t token,
                 const RouteOptions& options);

}  // namespace turnout::cpu
