#include "core/backend.h"

#include <omp.h>

#include <string>

#include "core/report.h"
#include "cpu/kernels.h"
#include "cpu/layout.h"
#include "cpu/operations.h"

namespace turnout {
namespace {

class CpuBackend final : public Backend {
 public:
  std::string describe(Device /*device*/) const override {
    const int threads = omp_get_max_threads();
    return "CPU with " + std::to_string(threads) + (threads == 1 ? " thread" : " threads") +
           ", using " + cpu::describe_instruction_sets();
  }

  size_t packed_expert_bytes(const PackedWeight& weight) const override {
    return static_cast<size_t>(cpu::layout_of(weight).expert_bytes());
  }

  bool reads_in_place(const PackedWeight& /*weight*/) const override { return true; }

  void prepack(const PackedWeight& packed, const WeightView& weight, const WeightView* gate,
               const Resources& resources) const override {
    cpu::prepack(packed, weight, gate, resources);
  }

  void unpack(const WeightView& weight, const WeightView* gate, const PackedWeight& packed,
              const Resources& resources) const override {
    cpu::unpack(weight, gate, packed, resources);
  }

  void quantize(const WeightView& quantized, const TensorView& source,
                const Resources& resources) const override {
    cpu::quantize(quantized, source, resources);
  }

  void route(const TensorView& ids, const TensorView& weights, const TensorView& logits,
             const RouteOptions& options, const Resources& resources) const override {
    cpu::route(ids, weights, logits, options, resources);
  }

  void combine(const CombineCall& call, const Resources& resources) const override {
    cpu::combine(call, resources);
  }

  size_t plan_workspace_bytes(int64_t /*routes*/, int64_t /*num_experts*/) const override {
    return 0;
  }

  void plan(const Plan& out, const TensorView& ids, int64_t num_experts,
            const Resources& /*resources*/) const override {
    cpu::plan(out, ids, num_experts);
  }

  size_t linear_workspace_bytes(const TensorView& x, const PackedWeight& weight) const override {
    return cpu::linear_workspace_bytes(x, weight);
  }

  void linear(const LinearCall& call, const Resources& resources) const override {
    cpu::linear(call, resources);
    report_kernel({.kernel = "linear", .family = cpu::instruction_set(call.weight).name});
  }

  size_t layer_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k,
                               DType dtype) const override {
    return cpu::layer_workspace_bytes(experts, tokens, top_k, dtype);
  }

  void layer(const LayerCall& call, const Resources& resources) const override {
    cpu::layer(call, resources);
    report_kernel({.kernel = "layer", .family = cpu::instruction_set(call.experts.up).name});
  }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace turnout
