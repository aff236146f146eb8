// What a back end does for the public API. Arguments have been validated, so a back end checks
// nothing but its own device, and calls with no rows or tokens reach only `plan` and
// `peer_layer`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "core/workspace.h"
#include "turnout/error.h"
#include "turnout/experts.h"
#include "turnout/linear.h"
#include "turnout/peers.h"
#include "turnout/plan.h"
#include "turnout/route.h"
#include "turnout/weight.h"

namespace turnout {

struct AddressCall;  // These three are in core/messages.h.
struct PackCall;
struct CombineCall;

/// `linear`, `grouped_linear` and `int8_linear`.
struct LinearCall {
  TensorView out = {};  ///< int32 or int8 exactly for `int8_linear`.
  TensorView x = {};
  PackedWeight weight = {};
  TensorView offsets = {};  ///< Present exactly for `grouped_linear`.
  LinearOptions options = {};
  float alpha = 1.0F;
};

/// One set of experts. Its routes are `ids` and `weights`, or follow from `logits` and `routing`.
struct LayerCall {
  TensorView out = {};
  TensorView x = {};
  TensorView ids = {};
  TensorView weights = {};
  TensorView logits = {};
  RouteOptions routing = {};  ///< `top_k` is set for both calls.
  Experts experts = {};
  ExpertsOptions options = {};
  std::span<const int32_t> read_ahead = {};  ///< Experts in the CPU's caches. It changes no result.
};

/// A set of experts, and the GEMM that writes its logits if they are not given.
struct Branch {
  std::optional<LinearCall> router = {};
  LayerCall experts = {};
  Resources router_resources = {};
  Resources experts_resources = {};
};

/// Everything from x to y. The shared branch's router is the shared expert's gate, and its output
/// is the routed branch's addend. Logits and that output lie outside the steps' workspaces.
struct WholeLayerCall {
  std::optional<Branch> shared = {};
  Branch routed = {};
};

class TrainingBackend;  // core/training.h

/// `RouteOptions::group_score` is never `automatic` here.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// One line on the device and the instructions in use. Throws DeviceError if it cannot be used.
  virtual std::string describe(Device device) const = 0;

  virtual const TrainingBackend& training() const = 0;

  virtual bool has_fp8(Device /*device*/) const { return true; }

  virtual size_t packed_expert_bytes(const PackedWeight& weight) const = 0;
  virtual bool reads_in_place(const PackedWeight& weight) const = 0;
  virtual void place_experts(const PackedWeight& /*packed*/) const {}
  virtual void prepack(const PackedWeight& packed, const WeightView& weight, const WeightView* gate,
                       const Resources& resources) const = 0;
  virtual void unpack(const WeightView& weight, const WeightView* gate, const PackedWeight& packed,
                      const Resources& resources) const = 0;
  virtual void quantize(const WeightView& quantized, const TensorView& source,
                        const Resources& resources) const = 0;

  virtual void route(const TensorView& ids, const TensorView& weights, const TensorView& logits,
                     const RouteOptions& options, const Resources& resources) const = 0;

  virtual void address_routes(const AddressCall& call, const Resources& resources) const = 0;
  virtual void pack_messages(const PackCall& call, const Resources& resources) const = 0;
  virtual void combine(const CombineCall& call, const Resources& resources) const = 0;

  virtual size_t plan_workspace_bytes(int64_t routes, int64_t num_experts) const = 0;
  virtual void plan(const Plan& out, const TensorView& ids, int64_t num_experts,
                    const Resources& resources) const = 0;

  /// It is largest for an `x` whose strides are 0, which no kernel reads where it lies.
  virtual size_t linear_workspace_bytes(const TensorView& x, const PackedWeight& weight) const = 0;
  virtual void linear(const LinearCall& call, const Resources& resources) const = 0;

  virtual size_t layer_workspace_bytes(const Experts& experts, int64_t tokens, int64_t top_k,
                                       DType dtype) const = 0;
  /// Whether a layer's routers and experts are under way at once, each in a workspace of its own.
  /// Otherwise they share one, which has room for the shared expert in the routed ones' launches.
  virtual bool overlaps_steps() const = 0;
  /// The routed branch's output may be x.
  virtual void layer(const WholeLayerCall& call) const = 0;
};

/// What only GPUs do.
class GpuBackend : public Backend {
 public:
  virtual size_t peer_workspace_bytes(const Experts& experts, const Peers& peers, int64_t top_k,
                                      DType dtype) const = 0;
  virtual void peer_layer(const LayerCall& call, const Peers& peers,
                          const Resources& resources) const = 0;

  /// The values of rows `ids` of a matrix in one of GGUF's formats. NaN for an id out of range.
  virtual void look_up(const TensorView& out, const TensorView& ids, const PackedWeight& table,
                       const Resources& resources) const = 0;
};

const Backend& cpu_backend();
const GpuBackend& cuda_backend();  ///< Defined only in a build with CUDA.

}  // namespace turnout
