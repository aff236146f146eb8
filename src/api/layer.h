// One call of a layer, checked in stages, so that the binding can allocate the workspace midway.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "api/call_check.h"
#include "turnout/layer.h"

namespace turnout {

/// The routes are `ids` and `weights` if given, or else follow from `logits` or from the router.
struct LayerInputs {
  TensorView x = {};
  TensorView ids = {};
  TensorView weights = {};
  TensorView logits = {};
  ExpertsOptions options = {};
  std::span<const int32_t> read_ahead = {};  ///< See cpu/read_ahead.h.
};

/// Serves `run_layer`, `run_moe` and `run_experts`. Call its functions once each, in their order.
class CheckedLayer {
 public:
  /// Keeps references to both.
  CheckedLayer(const Layer& layer, const LayerInputs& inputs);

  /// Returns the size of the workspace. The routed experts, which need most of it, may be given an
  /// `experts_workspace` of their own.
  size_t check_output(const TensorView& out, const Resources* experts_workspace = nullptr);

  void run(const Resources& resources);

 private:
  const Layer& layer_;
  const LayerInputs& inputs_;
  CallCheck check_;
  const PackedWeight* router_;  ///< Null unless this call runs it.
  RouteOptions routing_;
  TensorView out_;
  std::optional<Resources> experts_resources_;
  size_t workspace_bytes_ = 0;
};

}  // namespace turnout
