// The GPU's side of core/training.h.
#include "cuda/activations/combine.h"
#include "cuda/common/runtime.h"
#include "cuda/operations.h"
#include "cuda/router.h"
#include "cuda/training/kernels.h"
#include "cuda/training/operations.h"

namespace turnout::cuda {
namespace {

/// Makes the call's GPU current while it lives.
struct Place {
  explicit Place(const Scratch& scratch)
      : gpu(gpu_for(scratch.device)),
        current(scratch.device),
        stream(static_cast<cudaStream_t>(scratch.stream)) {}

  const Gpu& gpu;
  DeviceScope current;
  cudaStream_t stream;
};

class Training final : public TrainingBackend {
 public:
  GateOrder gate_order() const override { return cuda::gate_order; }

  void router(const LinearCall& given, const Scratch& scratch) const override {
    const Place place(scratch);
    LinearCall call = given;
    call.weight = computed_form(call.weight);
    if (suits_router_kernel(call, place.gpu))
      return run_routers(&call, nullptr, matrix_of(call.x), place.gpu, place.stream);
    linear(call, scratch.resources(cuda::linear_workspace_bytes(call.x, call.weight)), place.gpu,
           splits_inputs(call.weight));
  }

  void transposed_linear(const TransposedCall& given, const Scratch& scratch) const override {
    const Place place(scratch);
    TransposedCall call = given;
    call.weight = computed_form(call.weight);
    cuda::transposed_linear(call, scratch, place.gpu);
  }

  void low_rank(const LowRankCall& call, const Scratch& scratch) const override {
    const Place place(scratch);
    cuda::low_rank({.target = matrix_of(call.target),
                    .thin = matrix_of(call.thin),
                    .source = matrix_of(call.rows.values),
                    .gather = array_of<int32_t>(call.rows.gather),
                    .factors = call.factors,
                    .row_experts = array_of<int32_t>(call.row_experts),
                    .row_limit = row_limit_of(call.offsets),
                    .row_weights = array_of<float>(call.row_weights),
                    .rows = call.target.shape[0],
                    .experts = call.factors.a.shape[0],
                    .outputs = call.target.shape[1]},
                   place.gpu, place.stream);
  }

  void outer(const OuterCall& call, const Scratch& scratch) const override {
    const Place place(scratch);
    cuda::outer(call, place.stream);
  }

  void activation_gradient(const ActivationGradientCall& call,
                           const Scratch& scratch) const override {
    const Place place(scratch);
    cuda::activation_gradient(call, place.stream);
  }

  void sum_routes(const SumCall& call, const Scratch& scratch) const override {
    const Place place(scratch);
    combine({.out = matrix_of(call.out),
             .rows = matrix_of(call.rows),
             .inverse = array_of<int32_t>(call.inverse),
             .tokens = static_cast<int32_t>(call.inverse.shape[0]),
             .top_k = static_cast<int32_t>(call.inverse.shape[1]),
             .channels = static_cast<int32_t>(call.out.shape[1])},
            place.stream);
  }

  void adapted_experts(const AdaptedCall& given, const Scratch& scratch) const override {
    const Place place(scratch);
    AdaptedCall call = given;
    Experts& experts = call.layer.experts;
    experts.up = computed_form(experts.up);
    experts.down = computed_form(experts.down);
    cuda::adapted_experts(call, scratch, place.gpu);
  }
};

}  // namespace

const TrainingBackend& training_backend() {
  static const Training backend;
  return backend;
}

}  // namespace turnout::cuda
