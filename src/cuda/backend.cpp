// The CUDA back end. Each call makes the tensors' GPU current and launches on the caller's
// stream.
#include "core/backend.h"

#include <map>
#include <mutex>
#include <string>

#include "cuda/common/runtime.h"
#include "cuda/operations.h"
#include "cuda/parallel/messages.h"
#include "cuda/routing/plan.h"
#include "cuda/routing/route.h"
#include "cuda/training/operations.h"
#include "cuda/weights/layout.h"
#include "cuda/weights/prepack.h"
#include "cuda/weights/strided.h"
#include "turnout/error.h"

namespace turnout {
namespace {

/// A build has a family only if one of its targets takes it.
const cuda::KernelFamily& family_for([[maybe_unused]] const cuda::GpuProperties& gpu) {
#if defined(TURNOUT_WITHOUT_SM80)
  return cuda::sm90::family;
#elif defined(TURNOUT_WITHOUT_SM90)
  return cuda::sm80::family;
#else
  return gpu.has_tma() ? cuda::sm90::family : cuda::sm80::family;
#endif
}

/// Chooses once for each device.
const cuda::Gpu& gpu_of(Device device) {
  static std::mutex mutex;
  static std::map<int, cuda::Gpu> gpus;
  const std::lock_guard lock(mutex);
  if (!gpus.contains(device.index)) {
    const cuda::GpuProperties gpu = cuda::query_gpu(device.index);
    gpus.emplace(device.index, cuda::Gpu{gpu, family_for(gpu)});
  }
  return gpus.at(device.index);
}

/// Makes a GPU current while it lives. Throws DeviceError if no family serves it.
struct GpuScope {
  explicit GpuScope(Device device) : gpu(gpu_of(device)), current(device) {}

  const cuda::Gpu& gpu;
  cuda::DeviceScope current;
};

cudaStream_t stream_of(const Resources& resources) {
  return static_cast<cudaStream_t>(resources.stream);
}

/// Other chips would spend longer scaling groups of 32 than int8 saves them.
bool scales_groups(const PackedWeight& weight) {
  return weight.spec.format == Format::int4 && gpu_of(weight.device).is_graphics_chip();
}

PackedWeight as_computed(PackedWeight weight) {
  weight.spec = cuda::in_own_format(weight.spec);
  if (weight.compute == Compute::int8_group && !scales_groups(weight))
    weight.compute = Compute::native;
  if (weight.compute == Compute::fp8 && !gpu_of(weight.device).has_fp8()) {
    const cuda::Gpu& gpu = gpu_of(weight.device);
    throw ValueError("compute is fp8, but " + cuda::gpu_name(weight.device.index) + " runs the " +
                     gpu.name() + " kernels, and FP8 products need compute capability 8.9; " +
                     "leave compute at None, which multiplies these weights by 16-bit activations");
  }
  return weight;
}

LinearCall as_computed(LinearCall call) {
  call.weight = as_computed(call.weight);
  return call;
}

Experts as_computed(Experts experts) {
  experts.up = as_computed(experts.up);
  experts.down = as_computed(experts.down);
  return experts;
}

Branch as_computed(Branch branch) {
  if (branch.router) branch.router = as_computed(*branch.router);
  branch.experts.experts = as_computed(branch.experts.experts);
  return branch;
}

class CudaBackend final : public GpuBackend {
 public:
  std::string describe(Device device) const override {
    const cuda::Gpu& gpu = gpu_of(device);
    return cuda::gpu_name(device.index) + ", compute capability " +
           cuda::capability_name(gpu.capability) + ", " + std::to_string(gpu.sm_count) +
           " SMs, using " + gpu.name();
  }

  const TrainingBackend& training() const override { return cuda::training_backend(); }

  bool has_fp8(Device device) const override { return gpu_of(device).has_fp8(); }

  size_t packed_expert_bytes(const PackedWeight& weight) const override {
    return static_cast<size_t>(cuda::weight_layout(as_computed(weight)).expert_bytes);
  }

  bool reads_in_place(const PackedWeight& weight) const override {
    return cuda::has_tensor_maps(weight);
  }

  void prepack(const PackedWeight& packed, const WeightView& weight, const WeightView* gate,
               const Resources& resources) const override {
    const GpuScope scope(packed.device);
    cuda::prepack(as_computed(packed), weight, gate, stream_of(resources));
  }

  void unpack(const WeightView& weight, const WeightView* gate, const PackedWeight& packed,
              const Resources& resources) const override {
    const GpuScope scope(packed.device);
    cuda::unpack(weight, gate, as_computed(packed), stream_of(resources));
  }

  void quantize(const WeightView& quantized, const TensorView& source,
                const Resources& resources) const override {
    const GpuScope scope(source.device);
    cuda::quantize_weight(quantized, source, stream_of(resources));
  }

  void route(const TensorView& ids, const TensorView& weights, const TensorView& logits,
             const RouteOptions& options, const Resources& resources) const override {
    const GpuScope scope(logits.device);
    cuda::route(cuda::matrix_of(ids), cuda::matrix_of(weights), cuda::route_params(logits, options),
                logits.shape[0], stream_of(resources));
  }

  void address_routes(const AddressCall& call, const Resources& resources) const override {
    const GpuScope scope(call.ids.device);
    cuda::address_routes(call, stream_of(resources));
  }

  void pack_messages(const PackCall& call, const Resources& resources) const override {
    const GpuScope scope(call.tokens.device);
    cuda::pack_messages(call, stream_of(resources));
  }

  void combine(const CombineCall& call, const Resources& resources) const override {
    const GpuScope scope(call.out.device);
    cuda::combine_results(call, stream_of(resources));
  }

  size_t plan_workspace_bytes(int64_t routes, int64_t num_experts) const override {
    return static_cast<size_t>(cuda::chunk_count_entries(routes, num_experts)) * sizeof(int32_t);
  }

  void plan(const Plan& out, const TensorView& ids, int64_t num_experts,
            const Resources& resources) const override {
    const GpuScope scope(ids.device);
    const auto array = [](const TensorView& tensor) { return static_cast<int32_t*>(tensor.data); };
    cuda::plan({.ids = cuda::matrix_of(ids),
                .tokens = static_cast<int32_t>(ids.shape[0]),
                .top_k = static_cast<int32_t>(ids.shape[1]),
                .experts = static_cast<int32_t>(num_experts),
                .chunk_counts = static_cast<int32_t*>(resources.workspace),
                .out = {.counts = array(out.counts),
                        .offsets = array(out.offsets),
                        .packed_token = array(out.packed_token),
                        .packed_expert = array(out.packed_expert),
                        .packed_slot = array(out.packed_slot),
                        .inverse = array(out.inverse),
                        .packed_rows = array(out.offsets) + num_experts}},
               stream_of(resources));
  }

  size_t linear_workspace_bytes(const TensorView& x, const PackedWeight& weight) const override {
    return cuda::linear_workspace_bytes(x, as_computed(weight));
  }

  void linear(const LinearCall& call, const Resources& resources) const override {
    const GpuScope scope(call.x.device);
    cuda::linear(as_computed(call), resources, scope.gpu);
  }

  size_t layer_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k,
                               DType dtype) const override {
    return cuda::layer_workspace_bytes(as_computed(experts), tokens, top_k, dtype);
  }

  bool overlaps_steps() const override { return false; }

  void layer(const WholeLayerCall& call) const override {
    const GpuScope scope(call.routed.experts.x.device);
    WholeLayerCall computed = {.routed = as_computed(call.routed)};
    if (call.shared) computed.shared = as_computed(*call.shared);
    cuda::layer(computed, scope.gpu);
  }

  size_t peer_workspace_bytes(const Experts& experts, const Peers& peers, int64_t top_k,
                              DType dtype) const override {
    return cuda::peer_workspace_bytes(as_computed(experts), peers, top_k, dtype);
  }

  void peer_layer(const LayerCall& call, const Peers& peers,
                  const Resources& resources) const override {
    const GpuScope scope(call.x.device);
    LayerCall computed = call;
    computed.experts = as_computed(call.experts);
    cuda::peer_layer(computed, peers, resources, scope.gpu);
  }

  void look_up(const TensorView& out, const TensorView& ids, const PackedWeight& table,
               const Resources& resources) const override {
    const GpuScope scope(table.device);
    cuda::look_up(out, ids, as_computed(table), table.spec.format, stream_of(resources));
  }
};

}  // namespace

const cuda::Gpu& cuda::gpu_for(Device device) { return gpu_of(device); }
PackedWeight cuda::computed_form(const PackedWeight& weight) { return as_computed(weight); }

const GpuBackend& cuda_backend() {
  static const CudaBackend backend;
  return backend;
}

}  // namespace turnout
