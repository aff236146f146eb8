// The product with a weight's transpose: for each part of it, a dequantization and a 16-bit GEMM.
#include <algorithm>

#include "cuda/routing/plan.h"
#include "cuda/training/kernels.h"
#include "cuda/training/operations.h"

namespace turnout::cuda {
namespace {

/// The even size of the fewest parts, none larger than `most`.
int64_t even_part(int64_t total, int64_t most) {
  return ceil_div(total, ceil_div(total, std::max<int64_t>(most, 1)));
}

/// The largest part: whole experts if one fits, and else whole blocks of one.
PackedWeight part_of(const TransposedCall& call) {
  const WeightSpec& spec = call.weight.spec;
  const Format format = call.out.dtype == DType::float16 ? Format::float16 : Format::bfloat16;
  const int64_t unit = std::max(weight_layout(call.weight).block_inputs, 2 * panel_rows);
  PackedWeight part = {.spec = {format, 1, unit, spec.out_features}, .device = call.weight.device};
  const int64_t units = ceil_div(spec.in_features, unit);
  const int64_t fitting = call.scratch_bytes / weight_layout(part).expert_bytes;
  part.spec.experts = even_part(spec.experts, fitting / units);
  part.spec.out_features = std::min(even_part(units, fitting) * unit, spec.in_features);
  return part;
}

}  // namespace

void transposed_linear(const TransposedCall& call, const Scratch& scratch, const Gpu& gpu) {
  auto* const stream = static_cast<cudaStream_t>(scratch.stream);
  const WeightSpec& spec = call.weight.spec;
  const int64_t rows = call.out.shape[0];
  PackedWeight largest = part_of(call);
  const WeightSpec& most = largest.spec;
  largest.data = scratch.take<uint8_t>(most.experts * weight_layout(largest).expert_bytes);
  TileTable table;
  if (call.offsets.present()) {
    table = {scratch.take<RowTile>(most_row_tiles(rows, spec.experts, 8)),
             scratch.take<TileCounters>(1)};
  }
  const Tokens tokens = {.rows = matrix_of(call.rows.values),
                         .row_count = call.rows.values.shape[0],
                         .gather = array_of<int32_t>(call.rows.gather)};
  for (int64_t expert = 0; expert < spec.experts; expert += most.experts) {
    for (int64_t input = 0; input < spec.in_features; input += most.out_features) {
      PackedWeight part = largest;
      part.spec.experts = std::min(most.experts, spec.experts - expert);
      part.spec.out_features = std::min(most.out_features, spec.in_features - input);
      dequantize_transposed(part, call.weight, expert, input, stream);

      GemmShape shape = {part, call.out.dtype, rows, rows, gpu, tuning().up};
      shape.experts = spec.experts;  // Only the device knows this part's rows; they may be all.
      shape.has_plain_epilogue = true;
      gpu.family.configure_linear(table, shape);
      if (call.offsets.present()) {
        prepare_groups({.offsets = {array_of<int32_t>(call.offsets) + expert, DType::int32, 1, 0},
                        .experts = static_cast<int32_t>(part.spec.experts),
                        .rows = static_cast<int32_t>(rows),
                        .table = table},
                       /*sm_count=*/1, stream);
      }
      Matrix out = matrix_of(call.out);
      out.data = &out.at<uint16_t>(0, input);
      gpu.family.run_gemm({.name = "transposed",
                           .shape = shape,
                           .tokens = tokens,
                           .table = table,
                           .epilogue = {.out = out},
                           .out_is_padded = true},
                          stream);
    }
  }
}

}  // namespace turnout::cuda
