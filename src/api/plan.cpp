#include "turnout/plan.h"

#include "api/checks.h"
#include "api/dispatch.h"
#include "api/overlap.h"
#include "core/limits.h"

namespace turnout {

void check_plan_input(CallCheck& check, const TensorView& ids, int64_t num_experts) {
  check.input("ids", ids, {index_types, {any_size, any_size}, "[tokens, top_k]"});
  check_routes(ids.shape[0], ids.shape[1]);
  check_range("num_experts", num_experts, 1, limits::experts);
}

size_t plan_workspace_bytes(Device device, int64_t routes, int64_t num_experts) {
  check_range("routes", routes, 0, limits::routes);
  check_range("num_experts", num_experts, 1, limits::experts);
  return with_alignment_slack(backend_for(device).plan_workspace_bytes(routes, num_experts));
}

void plan(const Plan& out, const TensorView& ids, int64_t num_experts, const Resources& resources) {
  CallCheck check("ids", ids.device);
  check_plan_input(check, ids, num_experts);
  const auto output = [&](const char* name, const TensorView& tensor, int64_t length,
                          const char* axes) {
    check.output(name, tensor, {{DType::int32}, {length}, axes});
    if (!has_no_gaps(tensor)) {
      fail(name, " has stride ", tensor.strides[0], "; a plan's outputs must have stride 1");
    }
  };
  const int64_t routes = ids.shape[0] * ids.shape[1];
  output("counts", out.counts, num_experts, "[experts]");
  output("offsets", out.offsets, num_experts + 1, "[experts + 1]");
  output("packed_token", out.packed_token, routes, "[routes]");
  output("packed_expert", out.packed_expert, routes, "[routes]");
  output("packed_slot", out.packed_slot, routes, "[routes]");
  output("inverse", out.inverse, routes, "[routes]");
  const Resources lent =
      check.lend(resources, plan_workspace_bytes(ids.device, routes, num_experts));
  check.check_overlaps();
  backend_for(ids.device).plan(out, ids, num_experts, lent);
}

}  // namespace turnout
