// The activation of turnout/activation.h, on the values that one thread holds.
#pragma once

#include "cuda/common/device.cuh"
#include "turnout/activation.h"

namespace turnout::cuda {

inline constexpr float log2_e = 1.4426950408889634F;

/// sigmoid(value * slope)
TURNOUT_DEVICE float sigmoid(float value, float slope) {
  return ptx::reciprocal_approx(1.0F + ptx::exp2_approx(value * (slope * -log2_e)));
}

/// cap * tanh(value / cap). Near zero the sigmoid form cancels, so a series takes over.
TURNOUT_DEVICE float softcap(float value, float cap) {
  const float ratio = value * ptx::reciprocal_approx(cap);
  return fabsf(ratio) < 0.05F ? value * fmaf(ratio * ratio, -1.0F / 3, 1.0F)
                              : cap * fmaf(sigmoid(ratio, 2.0F), 2.0F, -1.0F);
}

/// Applies `function` to every `Stride`-th pair of values, from pair `First` on.
template <int First, int Stride, int Count, class Function>
TURNOUT_DEVICE void map_pairs(float (&values)[Count], Function function) {
#pragma unroll
  for (int i = 2 * First; i < Count; i += 2 * Stride) {
    values[i] = function(values[i]);
    values[i + 1] = function(values[i + 1]);
  }
}

/// Branches on the activation once for all values, not once for each.
template <int Stride, int Count>
TURNOUT_DEVICE void apply_function(float (&values)[Count], const Activation& a) {
  const auto map = [&](auto function) TURNOUT_INLINED { map_pairs<0, Stride>(values, function); };
  if (a.gate_limit != Activation::no_limit) {
    map([&](float g) TURNOUT_INLINED { return ptx::min_nan(g, a.gate_limit); });
  }
  switch (a.kind) {
    case ActivationKind::identity: break;
    case ActivationKind::relu:
      map([](float g) TURNOUT_INLINED { return ptx::max_nan(g, 0.0F); });
      break;
    case ActivationKind::relu2:
      map([](float g) TURNOUT_INLINED { return ptx::max_nan(g, 0.0F) * ptx::max_nan(g, 0.0F); });
      break;
    case ActivationKind::silu:
      map([&](float g) TURNOUT_INLINED { return g * sigmoid(g, a.alpha); });
      break;
    case ActivationKind::gelu:
      map([](float g) TURNOUT_INLINED { return 0.5F * g * (1.0F + erff(g * 0.70710678F)); });
      break;
    case ActivationKind::gelu_tanh:
      map([](float g) TURNOUT_INLINED {
        return g * sigmoid(g * fmaf(g * g, 0.044715F, 1.0F), 1.5957691F);
      });
      break;
    case ActivationKind::situ:
      map([&](float g) TURNOUT_INLINED { return softcap(g, a.gate_softcap) * sigmoid(g, 1.0F); });
      break;
  }
  if (a.output_limit != Activation::no_limit) {
    map([&](float g) TURNOUT_INLINED { return ptx::min_nan(g, a.output_limit); });
  }
}

/// Pairs of gate values alternate with pairs of up values. The results replace the gate values.
template <int Count>
TURNOUT_DEVICE void activate_gated(float (&values)[Count], const Activation& a) {
  apply_function<2>(values, a);
  if (a.kind == ActivationKind::situ) {
    map_pairs<1, 2>(values, [&](float u) TURNOUT_INLINED { return softcap(u, a.up_softcap); });
  }
  if (a.up_limit != Activation::no_limit || a.up_offset != 0.0F) {
    map_pairs<1, 2>(values, [&](float u) TURNOUT_INLINED {
      return ptx::max_nan(ptx::min_nan(u, a.up_limit), -a.up_limit) + a.up_offset;
    });
  }
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    values[i] *= values[i + 2];
    values[i + 1] *= values[i + 3];
  }
}

}  // namespace turnout::cuda
