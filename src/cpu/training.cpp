// LoRA and the activation's gradient. The thin GEMMs are those that read a weight in place.
#include "cpu/training.h"

#include <algorithm>
#include <cstring>

#include "core/activation_slope.h"
#include "core/limits.h"
#include "core/numbers.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace turnout::cpu {
namespace {

void multiply(const LinearCall& call, const Scratch& scratch) {
  const Backend& backend = cpu_backend();
  backend.linear(call, scratch.resources(backend.linear_workspace_bytes(call.x, call.weight)));
}

/// `stack` is [E, N, K].
PackedWeight lying(const TensorView& stack) {
  const Format narrow = stack.dtype == DType::bfloat16 ? Format::bfloat16 : Format::float16;
  return {.spec = {stack.dtype == DType::float32 ? Format::float32 : narrow, stack.shape[0],
                   stack.shape[1], stack.shape[2]},
          .data = stack.data,
          .in_place = {true, nullptr, stack.strides[0], stack.strides[1], stack.strides[2]}};
}

int64_t used_rows(const TensorView& offsets) { return load_integer(offsets, offsets.shape[0] - 1); }

/// `nanoseconds` is roughly what one index takes.
template <class Work>
void for_each(int64_t count, double nanoseconds, const Scratch& scratch, const Work& work) {
  const double total = static_cast<double>(count) * nanoseconds;
  in_parallel(thread_count({.threads = scratch.threads}, total), [&] {
#pragma omp for schedule(static)
    for (int64_t index = 0; index < count; ++index) work(index);
  });
}

double copy_time(const TensorView& rows) { return 0.25 * static_cast<double>(rows.shape[1]); }

TensorView gathered(const GatheredRows& rows, const TensorView& offsets, const Scratch& scratch) {
  const TensorView& values = rows.values;
  if (!rows.gather.present()) return values;
  const TensorView copy = scratch.rows(values.dtype, rows.gather.shape[0], values.shape[1]);
  const auto bytes = static_cast<size_t>(values.shape[1] * element_bytes(values.dtype));
  for_each(used_rows(offsets), copy_time(values), scratch, [&](int64_t row) {
    std::memcpy(row_of(copy, row).data, row_of(values, source_row(rows, row)).data, bytes);
  });
  return copy;
}

/// Of the float32 rows that `slots` names for each token. `weights` is by row, and may be null.
void sum_weighted(const SumCall& call, const float* row_weights, const TensorView& addend,
                  const Scratch& scratch) {
  const Kernels& kernels = *instruction_set({}).kernels;
  const int64_t top_k = call.inverse.shape[1];
  const double time = copy_time(call.out) * static_cast<double>(top_k);
  for_each(call.out.shape[0], time, scratch, [&](int64_t token) {
    const float* values[limits::top_k];
    float weights[limits::top_k];
    int routes = 0;
    for (int64_t route = token * top_k; route < (token + 1) * top_k; ++route) {
      const int64_t row = load_integer(call.inverse, route);
      if (row < 0) continue;
      values[routes] = floats_of(call.rows, row);
      weights[routes++] = row_weights != nullptr ? row_weights[row] : 1.0F;
    }
    kernels.combine({row_of(call.out, token), row_of(addend, token), call.out.shape[1], routes,
                     values, weights, panel_channels});
  });
}

/// By a GEMM's epilogue, since each 64 pre-activations are in the order of its accumulators.
void activate(const TensorView& inner, const TensorView& pre, int64_t rows, const Experts& experts,
              const Scratch& scratch) {
  const Kernels& kernels = *instruction_set({}).kernels;
  const Gemm gemm = {.weight = {.code = CodeKind::float32, .gated = experts.up.gated}};
  const int64_t width = gemm.weight.panel_outputs();
  const float unit = 1.0F;
  const auto* const scale = reinterpret_cast<const std::byte*>(&unit);
  for_each(rows, 4 * copy_time(pre), scratch, [&](int64_t row) {
    alignas(cache_line) float sums[panel_channels] = {};
    const Tile tile = {.gemm = &gemm, .rows = &scale, .row_count = 1, .accumulators = sums};
    std::byte* const target = row_of(inner, row).data;
    for (int64_t first = 0; first < inner.shape[1]; first += width) {
      const int64_t column = first / width * panel_channels;
      std::copy_n(floats_of(pre, row) + column,
                  std::min<int64_t>(panel_channels, pre.shape[1] - column), sums);
      kernels.run_epilogue(
          tile, {.activation = &experts.activation, .targets = &target, .dtype = inner.dtype},
          first, static_cast<int>(std::min(width, inner.shape[1] - first)));
    }
  });
}

/// The plan of a call, with each row's weight.
struct Routes {
  Routes(const LayerCall& call, const Scratch& scratch) {
    const int64_t tokens = call.x.shape[0];
    const int64_t top_k = call.routing.top_k;
    const int64_t experts = call.experts.up.spec.experts;
    const auto numbers = [&](int64_t count) { return scratch.vector(DType::int32, count); };
    TensorView ids = call.ids;
    TensorView weights = call.weights;
    if (call.logits.present()) {
      ids = scratch.rows(DType::int32, tokens, top_k);
      weights = scratch.rows(DType::float32, tokens, top_k);
      cpu_backend().route(ids, weights, call.logits, call.routing, {.threads = scratch.threads});
    }
    const int64_t rows = tokens * top_k;
    plan = {numbers(experts), numbers(experts + 1), numbers(rows),
            numbers(rows),    numbers(rows),        numbers(rows)};
    cpu_backend().plan(plan, ids, experts, {});
    inverse = {plan.inverse.data, DType::int32, {}, 2, {tokens, top_k}, {top_k, 1}};
    row_weights = scratch.vector(DType::float32, rows);
    for (int64_t row = 0; row < used_rows(plan.offsets); ++row) {
      const int64_t route = load_integer(plan.packed_slot, row);
      *floats_of(row_weights, row) =
          load_float(weights.data, weights.dtype,
                     route / top_k * weights.strides[0] + route % top_k * weights.strides[1]);
    }
  }

  Plan plan;
  TensorView inverse;
  TensorView row_weights;
};

/// pre = weight * pre + bias, for experts whose route weights multiply their input.
void weigh_inputs(const TensorView& pre, const TensorView& bias, const Routes& routes,
                  const Scratch& scratch) {
  for_each(used_rows(routes.plan.offsets), 4 * copy_time(pre), scratch, [&](int64_t row) {
    const Span own = row_of(bias, load_integer(routes.plan.packed_expert, row));
    const float weight = *floats_of(routes.row_weights, row);
    float* values = floats_of(pre, row);
    for (int64_t i = 0; i < pre.shape[1]; ++i) values[i] *= weight;
    for (int64_t i = 0; own.data != nullptr && i < pre.shape[1]; ++i)
      values[i] += load_float(own.data, own.dtype, i * own.stride);
  });
}

}  // namespace

void CpuTraining::router(const LinearCall& call, const Scratch& scratch) const {
  multiply(call, scratch);
}

void CpuTraining::low_rank(const LowRankCall& call, const Scratch& scratch) const {
  const TensorView& target = call.target;
  const int64_t rank = call.factors.a.shape[1];
  const TensorView thin =
      call.thin.present() ? call.thin : scratch.rows(DType::float32, target.shape[0], rank);
  const TensorView delta = scratch.rows(DType::float32, target.shape[0], target.shape[1]);
  multiply({thin, gathered(call.rows, call.offsets, scratch), lying(call.factors.a), call.offsets},
           scratch);
  multiply({delta, thin, lying(call.factors.b), call.offsets}, scratch);
  for_each(used_rows(call.offsets), copy_time(target), scratch, [&](int64_t row) {
    const float weight = call.row_weights.present() ? *floats_of(call.row_weights, row) : 1.0F;
    const float* from = floats_of(delta, row);
    float* to = floats_of(target, row);
#pragma omp simd
    for (int64_t i = 0; i < target.shape[1]; ++i) to[i] += weight * from[i];
  });
}

/// For each expert, a GEMM whose tokens are the ranks, and whose weight is its rows' transpose.
void CpuTraining::outer(const OuterCall& call, const Scratch& scratch) const {
  const TensorView rows = gathered(call.rows, call.offsets, scratch);
  const int64_t rank = call.thin.shape[1];
  const int64_t columns = call.out.shape[1];
  const auto product = [&](int64_t expert, int64_t first, int64_t count) {
    return LinearCall{.out = {floats_of(call.out, expert * rank),
                              DType::float32,
                              {},
                              2,
                              {rank, columns},
                              {call.out.strides[0], 1}},
                      .x = {floats_of(call.thin, first),
                            DType::float32,
                            {},
                            2,
                            {rank, count},
                            {1, call.thin.strides[0]}},
                      .weight = lying({row_of(rows, first).data,
                                       rows.dtype,
                                       {},
                                       3,
                                       {1, columns, count},
                                       {0, 1, rows.strides[0]}})};
  };
  const Backend& backend = cpu_backend();
  const LinearCall largest = product(0, 0, rows.shape[0]);
  const Resources resources =
      scratch.resources(backend.linear_workspace_bytes(largest.x, largest.weight));
  for (int64_t expert = 0; expert + 1 < call.offsets.shape[0]; ++expert) {
    const int64_t first = load_integer(call.offsets, expert);
    if (const int64_t count = load_integer(call.offsets, expert + 1) - first; count > 0) {
      backend.linear(product(expert, first, count), resources);
    } else {
      for (int64_t i = 0; i < rank; ++i)
        std::fill_n(floats_of(call.out, expert * rank + i), columns, 0.0F);
    }
  }
}

void CpuTraining::activation_gradient(const ActivationGradientCall& call,
                                      const Scratch& scratch) const {
  const int64_t channels = call.inner_gradient.shape[1];
  const Activation activation = call.activation;
  for_each(used_rows(call.offsets), 8.0 * static_cast<double>(channels), scratch, [&](int64_t row) {
    const float weight = *floats_of(call.row_weights, row);
    const float* pre = floats_of(call.pre, row);
    const float* gradients = floats_of(call.inner_gradient, row);
    float* out = floats_of(call.pre_gradient, row);
    float* inner = call.weighted_inner.present() ? floats_of(call.weighted_inner, row) : nullptr;
    std::fill_n(out, call.pre.shape[1], 0.0F);
    float sum = 0.0F;
    for (int64_t i = 0; i < channels; ++i) {
      const int64_t up = i + i / half_channels * half_channels;
      const int64_t gate = call.gated ? up + half_channels : i;
      const Sloped f = sloped_gate(pre[gate], activation);
      const Sloped u = call.gated ? sloped_up(pre[up], activation) : Sloped{1.0F, 0.0F};
      sum += gradients[i] * f.value * u.value;
      out[gate] = weight * gradients[i] * f.slope * u.value;
      if (call.gated) out[up] = weight * gradients[i] * f.value * u.slope;
      if (inner != nullptr) inner[i] = weight * f.value * u.value;
    }
    *floats_of(call.weight_gradient, row) = sum;
  });
}

void CpuTraining::sum_routes(const SumCall& call, const Scratch& scratch) const {
  sum_weighted(call, nullptr, {}, scratch);
}

void CpuTraining::adapted_experts(const AdaptedCall& call, const Scratch& scratch) const {
  const LayerCall& layer = call.layer;
  const Experts& experts = layer.experts;
  const Routes routes(layer, scratch);
  const TensorView& offsets = routes.plan.offsets;
  const int64_t rows = routes.row_weights.shape[0];
  const bool weighs_input = experts.weights_on_input;

  const PackedWeight up = gate_order().as_ungated(experts.up);
  const TensorView x = gathered({layer.x, routes.plan.packed_token}, offsets, scratch);
  const TensorView pre =
      call.pre.present() ? call.pre : scratch.rows(DType::float32, rows, up.spec.out_features);
  const LinearOptions up_options = {.bias = weighs_input ? TensorView{} : experts.up_bias,
                                    .static_scales = experts.up_static_scales};
  multiply({pre, x, up, offsets, up_options}, scratch);
  if (call.up.present()) low_rank({pre, call.up_thin, {x}, call.up, offsets}, scratch);
  if (weighs_input) weigh_inputs(pre, experts.up_bias, routes, scratch);

  const TensorView inner = scratch.rows(x.dtype, rows, experts.down.spec.in_features);
  activate(inner, pre, used_rows(offsets), experts, scratch);
  const TensorView outputs = scratch.rows(DType::float32, rows, x.shape[1]);
  const LinearOptions down_options = {.bias = experts.down_bias,
                                      .static_scales = experts.down_static_scales};
  multiply({outputs, inner, experts.down, offsets, down_options}, scratch);
  if (call.down.present())
    low_rank({outputs, call.down_thin, {inner}, call.down, offsets}, scratch);
  sum_weighted({layer.out, outputs, routes.inverse},
               weighs_input ? nullptr : floats_of(routes.row_weights, 0), layer.options.addend,
               scratch);
}

const TrainingBackend& CpuBackend::training() const {
  static const CpuTraining backend;
  return backend;
}

}  // namespace turnout::cpu
