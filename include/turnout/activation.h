// The function between an expert's two projections.
#pragma once

#include <cstdint>
#include <limits>

namespace turnout {

enum class ActivationKind : int32_t {
  identity,
  relu,
  relu2,      ///< relu(g)^2
  silu,       ///< g * sigmoid(alpha * g)
  gelu,       ///< With erf.
  gelu_tanh,  ///< With the tanh approximation.
  situ,       ///< softcap(g, gate_softcap) * sigmoid(g), and u becomes softcap(u, up_softcap)
};

/// With f the function that `kind` names and softcap(v, c) = c * tanh(v / c):
///
///     gated:    min(f(min(g, gate_limit)), output_limit) * (clamp(u, +-up_limit) + up_offset)
///     ungated:  min(f(min(u, gate_limit)), output_limit)
///
/// A NaN passes through every limit.
struct Activation {
  static constexpr float no_limit = std::numeric_limits<float>::infinity();

  ActivationKind kind = ActivationKind::silu;
  float alpha = 1.0F;
  float gate_limit = no_limit;
  float output_limit = no_limit;
  float up_limit = no_limit;
  float up_offset = 0.0F;
  float gate_softcap = 4.0F;
  float up_softcap = 25.0F;

  friend bool operator==(const Activation&, const Activation&) = default;
};

}  // namespace turnout
