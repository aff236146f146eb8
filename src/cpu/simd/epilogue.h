// The GEMM's epilogue (scales, bias, activation and narrowing), and the sum over a token's routes.
#pragma once

#include "cpu/simd/convert.h"

namespace turnout::cpu {
namespace {

// The activations of turnout/activation.h, on vectors, good to a few units of FP32's last place.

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

/// For `int8_linear`: keeps the exact accumulators, or multiplies them by alpha and rounds to int8.
inline void integer_epilogue(const Tile& tile, const Epilogue& epilogue) {
  if (epilogue.dtype == DType::int32) return;
  for (int i = 0; i < tile.row_count * panel_channels; i += lanes) {
    const Floats scaled = to_floats(load<Ints>(tile.accumulators + i)) * epilogue.alpha;
    const Floats clamped = at_most(at_least(scaled, -128.0F), 127.0F);
    store(tile.accumulators + i, to_ints(scaled == scaled ? round_to_integer(clamped) : Floats{}));
  }
}

inline void read_bias(float* values, const Span& bias, int64_t first, int outputs, int width) {
  if (bias.data == nullptr) {
    std::fill_n(values, width, 0.0F);
  } else {
    read_floats(values, bias.from(first), std::min(outputs, width), width);
  }
}

/// `results(row)` is where a row's 64 floats go.
template <bool AreIntegers, class Results>
void scale_rows(const Tile tile, const float* row_factors, const float* bias,
                const Results results) {
  const std::byte* factors = tile.gemm->weight.has_factors ? tile.panel : nullptr;
  const int64_t scale_offset = tile.gemm->scale_offset;
  for (int row = 0; row < tile.row_count; ++row) {
    float scale = load<float>(tile.rows[row] + scale_offset);
    if (row_factors != nullptr) scale *= row_factors[row];
    const float* accumulators = tile.accumulators + row * panel_channels;
    std::byte* target = results(row);
    TURNOUT_UNROLL
    for (int i = 0; i < panel_channels; i += lanes) {
      Floats sum =
          AreIntegers ? to_floats(load<Ints>(accumulators + i)) : load<Floats>(accumulators + i);
      if (factors != nullptr) sum *= load<Floats>(factors + i * 4);
      store(target + i * 4, multiply_add(sum, splat(scale), load<Floats>(bias + i)));
    }
  }
}

template <class Results>
void scale_and_add_bias(const Tile& tile, const Epilogue& epilogue, int64_t first, int outputs,
                        const Results& results) {
  const Layout& weight = tile.gemm->weight;
  alignas(cache_line) float bias[panel_channels];
  read_bias(bias, epilogue.bias, first, outputs, weight.panel_outputs());
  if (weight.gated) {
    read_bias(bias + half_channels, epilogue.gate_bias, first, outputs, half_channels);
  }
  if (weight.code == CodeKind::int8 && weight.compute == Compute::int8) {
    scale_rows<true>(tile, epilogue.row_factors, bias, results);
  } else {
    scale_rows<false>(tile, epilogue.row_factors, bias, results);
  }
}

/// Leaves each row's results at its start.
inline void activate_rows(const Tile tile, const Activation activation) {
  const bool gated = tile.gemm->weight.gated;
  const int width = tile.gemm->weight.panel_outputs();
  for (int row = 0; row < tile.row_count; ++row) {
    float* up = tile.accumulators + row * panel_channels;
    const float* gate = gated ? up + half_channels : up;
    for (int i = 0; i < width; i += lanes) {
      Floats result = activate(activation, load<Floats>(gate + i));
      if (gated) result *= shape_up(activation, load<Floats>(up + i));
      store(up + i, result);
    }
  }
}

/// The same for a gate with SiLU, in two loops. In one, the chain of dependent instructions is too
/// long for a core to overlap more than two vectors.
inline void activate_gated_silu(const Tile tile, Activation activation) {
  activation.kind = ActivationKind::silu;  // As a constant, it removes a branch from `shape_up`.
  constexpr int strip_rows = 16;
  alignas(cache_line) float decays[strip_rows][half_channels];
  for (int first = 0; first < tile.row_count; first += strip_rows) {
    const int rows = std::min(strip_rows, tile.row_count - first);
    float* up = tile.accumulators + first * panel_channels;
    float* gate = up + half_channels;
    for (int row = 0; row < rows; ++row) {
      for (int i = 0, at = row * panel_channels; i < half_channels; i += lanes, at += lanes) {
        const Floats g = at_most(load<Floats>(gate + at), activation.gate_limit);
        store(gate + at, g);
        store(decays[row] + i, decay(activation.alpha * g));
      }
    }
    for (int row = 0; row < rows; ++row) {
      for (int i = 0, at = row * panel_channels; i < half_channels; i += lanes, at += lanes) {
        const auto g = load<Floats>(gate + at);
        const Floats silu = g * sigmoid(activation.alpha * g, load<Floats>(decays[row] + i));
        store(up + at,
              at_most(silu, activation.output_limit) * shape_up(activation, load<Floats>(up + at)));
      }
    }
  }
}

template <DType Type>
void write_rows(const Tile& tile, const Epilogue& epilogue, int64_t first, int outputs) {
  const int64_t stride = epilogue.stride;
  std::byte* const* targets = epilogue.targets;
  const float* values = tile.accumulators;
  const int rows = tile.row_count;
  if (stride == 1 && outputs == half_channels) {  // A gated panel: a constant count unrolls.
    for (int row = 0; row < rows; ++row, values += panel_channels) {
      write_floats(Span{targets[row], Type}.from(first), values, half_channels);
    }
    return;
  }
  for (int row = 0; row < rows; ++row, values += panel_channels) {
    write_floats(Span{targets[row], Type, stride}.from(first), values, outputs);
  }
}

inline void run_epilogue(const Tile& tile, const Epilogue& epilogue, int64_t first, int outputs) {
  const DType type = epilogue.dtype;
  const Activation* activation = epilogue.activation;
  const int64_t skipped = first - epilogue.first_target;
  if (type == DType::float32 && activation == nullptr && epilogue.stride == 1 &&
      outputs == panel_channels) {
    const auto in_target = [targets = epilogue.targets, skipped](int row) {
      return targets[row] + skipped * 4;
    };
    return scale_and_add_bias(tile, epilogue, first, outputs, in_target);
  }
  if (type == DType::int32 || type == DType::int8) {
    integer_epilogue(tile, epilogue);
  } else {
    const auto in_place = [accumulators = tile.accumulators](int row) {
      return reinterpret_cast<std::byte*>(accumulators + row * panel_channels);
    };
    scale_and_add_bias(tile, epilogue, first, outputs, in_place);
  }
  if (activation != nullptr) {
    const bool is_swiglu = activation->kind == ActivationKind::silu && tile.gemm->weight.gated;
    is_swiglu ? activate_gated_silu(tile, *activation) : activate_rows(tile, *activation);
  }
  switch (type) {
    case DType::bfloat16: return write_rows<DType::bfloat16>(tile, epilogue, skipped, outputs);
    case DType::float16: return write_rows<DType::float16>(tile, epilogue, skipped, outputs);
    case DType::int8: return write_rows<DType::int8>(tile, epilogue, skipped, outputs);
    default: return write_rows<DType::float32>(tile, epilogue, skipped, outputs);
  }
}

inline void combine(const CombineJob& job) {
  constexpr int vectors = panel_channels / lanes;
  alignas(cache_line) float results[panel_channels];
  for (int64_t first = 0; first < job.outputs; first += panel_channels) {
    const auto count = static_cast<int>(std::min<int64_t>(panel_channels, job.outputs - first));
    Floats sums[vectors] = {};
    for (int route = 0; route < job.routes; ++route) {
      const float* values = job.values[route] + first / panel_channels * job.panel_stride;
      TURNOUT_UNROLL
      for (int i = 0; i < vectors; ++i) {
        sums[i] =
            multiply_add(load<Floats>(values + i * lanes), splat(job.weights[route]), sums[i]);
      }
    }
    const bool has_addend = job.addend.data != nullptr;
    if (has_addend) read_floats(results, job.addend.from(first), count, panel_channels);
    TURNOUT_UNROLL
    for (int i = 0; i < vectors; ++i) {
      store(results + i * lanes,
            has_addend ? sums[i] + load<Floats>(results + i * lanes) : sums[i]);
    }
    if (is_plain_bfloat16(job.target) && count == panel_channels) {
      write_floats({job.target.data + first * 2, DType::bfloat16}, results, panel_channels);
    } else {
      write_floats(job.target.from(first), results, count);
    }
  }
}

}  // namespace
}  // namespace turnout::cpu
