// What makes a valid turnout::Experts.
#include <algorithm>
#include <cmath>

#include "api/checks.h"

namespace turnout {
namespace {

void check_activation(const Activation& activation) {
  if (activation.kind < ActivationKind::identity || activation.kind > ActivationKind::situ) {
    fail("activation.kind is ", static_cast<int>(activation.kind),
         "; use a member of turnout::ActivationKind");
  }
  const auto require = [](const char* name, float value, bool holds, const char* rule) {
    if (!holds) fail("activation.", name, " is ", value, "; it must be ", rule);
  };
  const auto finite = [&](const char* name, float value) {
    require(name, value, std::isfinite(value), "finite");
  };
  const auto upper_limit = [&](const char* name, float value) {
    require(name, value, value > -Activation::no_limit, "a number, or infinity for no limit");
  };
  const auto softcap = [&](const char* name, float value) {
    require(name, value, std::isfinite(value) && value > 0, "finite and above 0");
  };
  finite("alpha", activation.alpha);
  finite("up_offset", activation.up_offset);
  upper_limit("gate_limit", activation.gate_limit);
  upper_limit("output_limit", activation.output_limit);
  require("up_limit", activation.up_limit, activation.up_limit >= 0, "0 or more");
  softcap("gate_softcap", activation.gate_softcap);
  softcap("up_softcap", activation.up_softcap);
}

void check_projections(const PackedWeight& up, const PackedWeight& down) {
  check_packed("up", up);
  check_packed("down", down);
  const auto found = {down.spec.experts, down.spec.out_features, down.spec.in_features};
  const auto needed = {up.spec.experts, up.spec.in_features, up.spec.out_features};
  if (!std::ranges::equal(found, needed)) {
    fail("down has shape ", Sizes{found},
         "; to match up it must be [experts, hidden, inner] = ", Sizes{needed});
  }
  if (down.gated) fail("down is gated; pack the gate with up");
  if (down.compute != up.compute) {
    fail("down has ", down.compute, " compute, but up has ", up.compute,
         "; pack both for the same compute type");
  }
}

}  // namespace

void check_experts(CallCheck& check, const Experts& experts) {
  check_projections(experts.up, experts.down);
  check.check_device("down", experts.down.device);
  check_activation(experts.activation);
  if (experts.gate_bias.present() && !experts.up.gated) {
    fail("gate_bias was given, but there is no gate; pass a gate or leave gate_bias out");
  }
  const WeightSpec& up = experts.up.spec;
  const auto inner = {up.experts, up.out_features};
  const auto hidden = {up.experts, up.in_features};
  check.optional_input("up_bias", experts.up_bias, {float_types, inner, "[experts, inner]"});
  check.optional_input("gate_bias", experts.gate_bias, {float_types, inner, "[experts, inner]"});
  check.optional_input("down_bias", experts.down_bias, {float_types, hidden, "[experts, hidden]"});
  check_static_scales(check, "up_static_scales", experts.up_static_scales, experts.up);
  check_static_scales(check, "down_static_scales", experts.down_static_scales, experts.down);
}

}  // namespace turnout
