// The CUDA back end. Each call makes the tensors' GPU current and launches on the caller's
// stream.
#include "core/backend.h"

#include <map>
#include <mutex>
#include <string>

#include "cuda/common/runtime.h"
#include "cuda/operations.h"
#include "cuda/routing/plan.h"
#include "cuda/routing/route.h"
#include "cuda/weights/layout.h"
#include "cuda/weights/prepack.h"
#include "cuda/weights/strided.h"
#include "turnout/error.h"

namespace turnout {
namespace {

/// The first family that runs on a GPU serves it.
const cuda::KernelFamily* const families[] = {&cuda::sm90::family};

cuda::Gpu choose_family(int index) {
  const cuda::GpuProperties gpu = cuda::query_gpu(index);
  std::string served;
  for (const cuda::KernelFamily* family : families) {
    if (gpu.major == family->major && gpu.minor == family->minor) return {*family, gpu.sm_count};
    served += std::string(family->gpus) + " or ";
  }
  throw DeviceError("device cuda:" + std::to_string(index) + " is " + cuda::gpu_name(index) +
                    ", of compute capability " + std::to_string(gpu.major) + "." +
                    std::to_string(gpu.minor) + ", for which there are no kernels; use " + served +
                    "the CPU");
}

/// Chooses once for each device.
const cuda::Gpu& gpu_of(Device device) {
  static std::mutex mutex;
  static std::map<int, cuda::Gpu> gpus;
  const std::lock_guard lock(mutex);
  if (!gpus.contains(device.index)) gpus.emplace(device.index, choose_family(device.index));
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

/// These tensor cores would spend longer scaling groups of 32 than int8 saves them.
PackedWeight as_computed(PackedWeight weight) {
  if (weight.compute == Compute::int8_group) weight.compute = Compute::native;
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

class CudaBackend final : public Backend {
 public:
  std::string describe(Device device) const override {
    const cuda::Gpu& gpu = gpu_of(device);
    return cuda::gpu_name(device.index) + ", " + std::to_string(gpu.sm_count) + " SMs, using " +
           gpu.family.name;
  }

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
};

}  // namespace

const Backend& cuda_backend() {
  static const CudaBackend backend;
  return backend;
}

}  // namespace turnout
