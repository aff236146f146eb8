// The activations of turnout/activation.h, on vectors, good to a few units of FP32's last place.
#pragma once

#include "cpu/simd/vector.h"

namespace turnout::cpu {
namespace {

/// Highest power first.
template <size_t Count>
TURNOUT_INLINE Floats polynomial(Floats x, const float (&coefficients)[Count]) {
  Floats result = splat(coefficients[0]);
  TURNOUT_UNROLL
  for (size_t i = 1; i < Count; ++i) result = multiply_add(result, x, splat(coefficients[i]));
  return result;
}

/// e^x = power * (1 + rest)
struct Exponential {
  Floats power;
  Floats rest;
};

/// For x <= 0. Results below FP32's normal range become zero.
TURNOUT_INLINE Exponential split_exponential(Floats x) {
  constexpr float aligner = 0x1.8p23F + 127.0F;  // Leaves a biased exponent in the low bits.
  constexpr float taylor[] = {1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F};
  x = at_least(x, -88.0F);
  const Floats aligned = multiply_add(x, splat(1.44269504F), splat(aligner));
  const Floats exponent = aligned - aligner;
  // ln 2 comes in two parts, the first so short that its product is exact.
  Floats reduced = multiply_add(exponent, splat(-0.693359375F), x);
  reduced = multiply_add(exponent, splat(2.12194440e-4F), reduced);
  return {Floats(Words(aligned) << 23), polynomial(reduced, taylor) * reduced};
}

TURNOUT_INLINE Floats exponential(Floats x) {
  const Exponential e = split_exponential(x);
  return multiply_add(e.power, e.rest, e.power);
}

TURNOUT_INLINE Floats decay(Floats x) { return exponential(-absolute(x)); }

TURNOUT_INLINE Floats sigmoid(Floats x, Floats decayed) {
  return (x < 0.0F ? decayed : splat(1.0F)) / (1.0F + decayed);
}

TURNOUT_INLINE Floats sigmoid(Floats x) { return sigmoid(x, decay(x)); }

/// cap * tanh(x / cap)
TURNOUT_INLINE Floats softcap(Floats x, float cap) {
  const Exponential e = split_exponential(absolute(x) * (-2.0F / cap));
  const Floats less_one = multiply_add(e.power, e.rest, e.power - 1.0F);
  const Floats magnitude = less_one / (-2.0F - less_one) * cap;
  return x < 0.0F ? -magnitude : magnitude;
}

/// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun.
TURNOUT_INLINE Floats normal_cdf(Floats x) {
  constexpr float fit[] = {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
  const Floats t = 1.0F / multiply_add(absolute(x), splat(0.3275911F * 0.70710678F), splat(1.0F));
  const Floats tail = 0.5F * t * polynomial(t, fit) * exponential(-0.5F * x * x);
  return x < 0.0F ? tail : 1.0F - tail;
}

TURNOUT_INLINE Floats apply_kind(const Activation& activation, Floats g) {
  switch (activation.kind) {
    case ActivationKind::identity: return g;
    case ActivationKind::relu: return at_least(g, 0.0F);
    case ActivationKind::relu2: return at_least(g, 0.0F) * at_least(g, 0.0F);
    case ActivationKind::silu: return g * sigmoid(activation.alpha * g);
    case ActivationKind::gelu: return g * normal_cdf(g);
    case ActivationKind::gelu_tanh: return g * sigmoid(1.59576912F * (g + 0.044715F * g * g * g));
    case ActivationKind::situ: return softcap(g, activation.gate_softcap) * sigmoid(g);
  }
  return g;
}

TURNOUT_INLINE Floats activate(const Activation& activation, Floats gate) {
  return at_most(apply_kind(activation, at_most(gate, activation.gate_limit)),
                 activation.output_limit);
}

/// What multiplies the activated gate.
TURNOUT_INLINE Floats shape_up(const Activation& activation, Floats up) {
  if (activation.kind == ActivationKind::situ) up = softcap(up, activation.up_softcap);
  return at_most(at_least(up, -activation.up_limit), activation.up_limit) + activation.up_offset;
}

}  // namespace
}  // namespace turnout::cpu
