// The launches of a dense or grouped GEMM.
#include "core/tuning.h"
#include "cuda/activations/input.h"
#include "cuda/operations.h"
#include "cuda/router.h"
#include "cuda/routing/plan.h"

namespace turnout::cuda {
namespace {

struct Buffers {
  TileTable table;
  int32_t* row_expert;
  Tokens room;
};

bool is_float32(const PackedWeight& weight) { return weight.spec.format == Format::float32; }

bool reads_in_place(const TensorView& x, const PackedWeight& weight) {
  return (is_float32(weight) ? has_whole_pieces : readable_in_place)(matrix_of(x), weight);
}

Buffers take_buffers(WorkspaceCutter& workspace, const TensorView& x, const PackedWeight& weight) {
  const int64_t rows = x.shape[0];
  const int64_t converted = reads_in_place(x, weight) ? 0 : rows;
  return {.table = {workspace.take<RowTile>(most_row_tiles(rows, weight.spec.experts, 8)),
                    workspace.take<TileCounters>(1)},
          .row_expert = workspace.take<int32_t>(converted),
          .room = take_tokens(workspace, weight, operand_type(weight, x.dtype), converted)};
}

}  // namespace

size_t linear_workspace_bytes(const TensorView& x, const PackedWeight& weight) {
  WorkspaceCutter workspace(nullptr);
  take_buffers(workspace, x, weight);
  return workspace.used_bytes();
}

void linear(const LinearCall& call, const Resources& resources, const Gpu& gpu,
            bool splits_inputs) {
  auto* const stream = static_cast<cudaStream_t>(resources.stream);
  const PackedWeight& weight = call.weight;
  const int64_t rows = call.x.shape[0];
  WorkspaceCutter workspace(resources.workspace);
  const Buffers buffers = take_buffers(workspace, call.x, weight);
  if (is_float32(weight)) {
    const Input tokens =
        reads_in_place(call.x, weight)
            ? Input{.tokens = {.rows = matrix_of(call.x)}}
            : converted_input(matrix_of(call.x), rows, {}, {}, weight, buffers.room);
    convert_rows(tokens.convert, false, stream);
    return run_routers(&call, nullptr, tokens.tokens.rows, gpu, stream);
  }
  Input input = prepare_input(matrix_of(call.x), rows, matrix_of(call.options.x_scales),
                              matrix_of(call.options.static_scales), weight, buffers.room);
  GemmShape shape = {weight, input.tokens.rows.dtype, rows, rows, gpu, tuning().up};
  shape.splits_inputs = splits_inputs;
  shape.has_plain_epilogue =
      !call.options.bias.present() && can_stage(matrix_of(call.out), weight.spec.out_features);
  TileTable table = call.offsets.present() ? buffers.table : TileTable{};
  gpu.family.configure_linear(table, shape);
  if (call.offsets.present()) {
    int32_t* row_expert = input.convert.static_scales.present() ? buffers.row_expert : nullptr;
    input.convert.row_expert = row_expert;
    prepare_groups({.offsets = matrix_of(call.offsets),
                    .experts = static_cast<int32_t>(weight.spec.experts),
                    .rows = static_cast<int32_t>(rows),
                    .table = table,
                    .row_expert = row_expert,
                    .out = matrix_of(call.out),
                    .channels = static_cast<int32_t>(weight.spec.out_features)},
                   gpu.sm_count, stream);
  }
  convert_rows(input.convert, false, stream);
  gpu.family.run_gemm({.name = "linear",
                       .shape = shape,
                       .tokens = input.tokens,
                       .table = table,
                       .load_weights_early = input.convert.conversion != Conversion::none,
                       .epilogue = {.out = matrix_of(call.out),
                                    .alpha = call.alpha,
                                    .bias = matrix_of(call.options.bias)}},
                      stream);
}

}  // namespace turnout::cuda
