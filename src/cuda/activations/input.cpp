#include "cuda/activations/input.h"

#include <limits>

#include "core/formats.h"

namespace turnout::cuda {
namespace {

bool has_block_scales(const PackedWeight& weight) {
  return activation_quantization(weight).group != 0;
}

}  // namespace

DType operand_type(const PackedWeight& weight, DType given) {
  const ActivationQuantization quantization = activation_quantization(weight);
  if (quantization.present()) return quantization.type;
  return given == DType::float32 ? DType::float16 : given;
}

DType inner_type(const PackedWeight& down, DType given) {
  const bool is_wide = down.compute == Compute::int8_group ||
                       (down.compute == Compute::native && given == DType::float16);
  return is_wide ? DType::float32 : DType::bfloat16;
}

Matrix take_rows(WorkspaceCutter& workspace, DType dtype, int64_t rows, int64_t columns) {
  const int64_t row_bytes = round_up<int64_t>(columns * element_bytes(dtype), 128);
  return {workspace.take<uint8_t>(rows * row_bytes), dtype, row_bytes / element_bytes(dtype), 1};
}

Tokens take_tokens(WorkspaceCutter& workspace, const PackedWeight& weight, DType type,
                   int64_t rows) {
  const int64_t columns = weight.spec.in_features;
  const int64_t scales = activation_quantization(weight).scales_per_row(columns);
  const int64_t column = round_up<int64_t>(rows, 4);
  return {.rows = take_rows(workspace, type, rows, columns),
          .row_count = rows,
          .scales = {workspace.take<float>(column * scales), DType::float32, 1, column},
          .has_scale_columns = has_block_scales(weight)};
}

bool readable_in_place(const Matrix& source, const PackedWeight& weight) {
  return source.dtype == operand_type(weight, source.dtype) && has_aligned_rows(source) &&
         source.row_stride >= weight.spec.in_features &&
         source.row_stride * element_bytes(source.dtype) <= std::numeric_limits<int32_t>::max();
}

Input prepare_input(const Matrix& source, int64_t rows, const Matrix& given_scales,
                    const Matrix& static_scales, const PackedWeight& weight, const Tokens& room) {
  if (readable_in_place(source, weight)) {
    return {.tokens = {.rows = source, .row_count = rows, .scales = given_scales}};
  }
  return converted_input(source, rows, given_scales, static_scales, weight, room);
}

Input converted_input(const Matrix& source, int64_t rows, const Matrix& given_scales,
                      const Matrix& static_scales, const PackedWeight& weight, const Tokens& room) {
  const bool same_type = source.dtype == room.rows.dtype;
  const Conversion scaled =
      has_block_scales(weight) ? Conversion::block_scale : Conversion::row_scale;
  return {.convert = {.conversion = same_type ? Conversion::copy : scaled,
                      .source = source,
                      .target = room.rows,
                      .scales = room.scales,
                      .rows = static_cast<int32_t>(rows),
                      .columns = static_cast<int32_t>(weight.spec.in_features),
                      .static_scales = static_scales},
          .tokens = {.rows = room.rows,
                     .row_count = rows,
                     .scales = same_type ? given_scales : room.scales,
                     .has_scale_columns = !same_type && room.has_scale_columns}};
}

}  // namespace turnout::cuda
