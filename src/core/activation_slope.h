// The activation of turnout/activation.h with its derivatives, for both back ends. At a limit, the
// derivative is that from within.
#pragma once

#include <cmath>

#include "core/portable.h"
#include "turnout/activation.h"

namespace turnout {

struct Sloped {
  float value;
  float slope;
};

namespace detail {

TURNOUT_HOST_DEVICE Sloped sloped_softcap(float value, float cap) {
  const float t = tanhf(value / cap);
  return {cap * t, 1.0F - t * t};
}

/// factor * sigmoid(argument)
TURNOUT_HOST_DEVICE Sloped times_sigmoid(Sloped factor, Sloped argument) {
  const float s = 1.0F / (1.0F + expf(-argument.value));
  return {factor.value * s, s * (factor.slope + factor.value * (1.0F - s) * argument.slope)};
}

TURNOUT_HOST_DEVICE Sloped sloped_function(float g, const Activation& a) {
  switch (a.kind) {
    case ActivationKind::identity: break;
    case ActivationKind::relu: return g <= 0.0F ? Sloped{0.0F, 0.0F} : Sloped{g, 1.0F};
    case ActivationKind::relu2: return g <= 0.0F ? Sloped{0.0F, 0.0F} : Sloped{g * g, 2.0F * g};
    case ActivationKind::silu: return times_sigmoid({g, 1.0F}, {a.alpha * g, a.alpha});
    case ActivationKind::gelu: {
      const float share = 0.5F * (1.0F + erff(g * 0.70710678F));
      return {g * share, share + g * 0.39894228F * expf(-0.5F * g * g)};
    }
    case ActivationKind::gelu_tanh: {
      const float cubic = 0.044715F * g * g;
      return times_sigmoid({g, 1.0F},
                           {1.5957691F * g * (1.0F + cubic), 1.5957691F * (1.0F + 3.0F * cubic)});
    }
    case ActivationKind::situ: return times_sigmoid(sloped_softcap(g, a.gate_softcap), {g, 1.0F});
  }
  return {g, 1.0F};
}

}  // namespace detail

/// The factor that comes from the gate, or the whole of an ungated activation.
TURNOUT_HOST_DEVICE Sloped sloped_gate(float g, const Activation& a) {
  const bool is_limited = g > a.gate_limit;
  const Sloped f = detail::sloped_function(is_limited ? a.gate_limit : g, a);
  if (f.value > a.output_limit) return {a.output_limit, 0.0F};
  return {f.value, is_limited ? 0.0F : f.slope};
}

TURNOUT_HOST_DEVICE Sloped sloped_up(float u, const Activation& a) {
  Sloped f = {u, 1.0F};
  if (a.kind == ActivationKind::situ) f = detail::sloped_softcap(u, a.up_softcap);
  if (fabsf(f.value) > a.up_limit) f = {copysignf(a.up_limit, f.value), 0.0F};
  return {f.value + a.up_offset, f.slope};
}

}  // namespace turnout
