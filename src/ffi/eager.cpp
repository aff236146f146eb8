#include "ffi/eager.h"

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <new>
#include <stdexcept>

#include "core/backend.h"
#include "core/portable.h"
#include "turnout/linear.h"

namespace turnout::ffi {
namespace {

/// On a GPU, torch gives freed memory only to later work on the same stream, so it may be freed as
/// soon as the kernels are launched.
class Scratch {
 public:
  Scratch(size_t bytes, Device device) {
    if (bytes == 0) return;
    const DLPackManagedTensorAllocator allocate = TVMFFIEnvGetDLPackManagedTensorAllocator();
    auto size = static_cast<int64_t>(bytes);
    DLTensor wanted = {};
    wanted.device = {device.type == DeviceType::cuda ? kDLCUDA : kDLCPU, device.index};
    wanted.ndim = 1;
    wanted.dtype = {kDLUInt, 8, 1};
    wanted.shape = &size;
    const auto ignore_message = [](void*, const char*, const char*) {};
    if (allocate == nullptr || allocate(&wanted, &tensor_, nullptr, ignore_message) != 0) {
      throw std::bad_alloc();
    }
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    if (tensor_ != nullptr) tensor_->deleter(tensor_);
  }

  std::byte* at(size_t offset) const {
    if (tensor_ == nullptr) return nullptr;
    const DLTensor& tensor = tensor_->dl_tensor;
    return static_cast<std::byte*>(tensor.data) + tensor.byte_offset + offset;
  }

 private:
  DLManagedTensorVersioned* tensor_ = nullptr;
};

/// The arguments that both calls start with.
struct Layer {
  explicit Layer(Reader& read)
      : x(read.input_rows("x")),
        out(read.output_rows("out")),
        experts(read.experts()),
        has_workspace(!read.next_is_none()),
        resources(read.resources_with_workspace(x.device)) {}

  /// What the caller has not lent.
  size_t missing_bytes(int64_t top_k) const {
    if (has_workspace) return 0;
    return experts_workspace_bytes(experts, x.shape[0], top_k, out.dtype);
  }

  Resources with_workspace(void* workspace, size_t bytes) const {
    return {workspace, bytes, resources.stream, resources.threads};
  }

  TensorView x;
  TensorView out;
  Experts experts;
  bool has_workspace;
  Resources resources;
};

void experts(Reader& read) {
  const Layer layer(read);
  const TensorView ids = read.rows("ids");
  const TensorView weights = read.rows("weights");
  const ExpertsOptions options = {.expert_map = read.tensor("expert_map")};
  const size_t bytes = layer.missing_bytes(ids.shape[1]);
  const Scratch scratch(bytes, layer.x.device);
  run_experts(layer.out, layer.x, ids, weights, layer.experts, options,
              bytes == 0 ? layer.resources : layer.with_workspace(scratch.at(0), bytes));
}

void moe(Reader& read) {
  const Layer layer(read);
  const TensorView& x = layer.x;
  const RouteOptions routing = read.routing();
  const ExpertsOptions options = {.addend = read.rows("addend")};
  TensorView logits = read.rows("logits");
  const size_t bytes = layer.missing_bytes(routing.top_k);
  const auto run = [&](void* workspace) {
    run_moe(layer.out, x, logits, routing, layer.experts, options,
            bytes == 0 ? layer.resources : layer.with_workspace(workspace, bytes));
  };
  if (logits.present()) return run(Scratch(bytes, x.device).at(0));

  const PackedWeight router = read.packed();
  const LinearOptions router_options = {.bias = read.row("router_bias")};
  const size_t router_bytes = linear_workspace_bytes(x, router);
  const int64_t count = router.spec.out_features;
  const size_t logits_bytes =
      round_up(static_cast<size_t>(x.shape[0] * count) * sizeof(float), workspace_alignment);
  const Scratch scratch(logits_bytes + std::max(router_bytes, bytes), x.device);
  logits = view(scratch.at(0), DType::float32, {x.shape[0], count}, x.device);
  linear(logits, x, router, router_options,
         layer.with_workspace(scratch.at(logits_bytes), router_bytes));
  run(scratch.at(logits_bytes));
}

bool attempt(void (*call)(Reader&), Reader& read) {
  try {
    call(read);
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

}  // namespace

bool eager_experts(Reader& read) { return attempt(experts, read); }
bool eager_moe(Reader& read) { return attempt(moe, read); }

}  // namespace turnout::ffi
