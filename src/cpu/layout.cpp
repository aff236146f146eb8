#include "cpu/layout.h"

#include "core/portable.h"

namespace turnout::cpu {
namespace {

/// What the kernels assume of a format, besides a decoder for its kind of code.
constexpr bool kernels_can_read(FormatInfo row) {
  const bool is_integer = row.code == CodeKind::uint4 || row.code == CodeKind::int8;
  const int groups = row.group_sizes | row.block_inputs;
  const uint32_t computes = row.computes | row.per_channel_computes;
  return groups % (is_integer ? 32 : smallest_group) == 0 && groups < 2 * largest_group &&
         (row.block_outputs == 1 || row.block_outputs == fp8_block_size) &&
         row.default_zero == (row.code == CodeKind::uint4 ? 8 : 0) &&
         (is_integer || (computes & compute_set(Compute::int8, Compute::int8_group)) == 0) &&
         !(row.reads_in_place && row.is_quantized());
}
static_assert(every_format(kernels_can_read));

GroupScales group_scales_of(const WeightSpec& spec) {
  const FormatInfo format = format_info(spec.format);
  switch (format.scale) {
    case ScaleKind::none: return GroupScales::none;
    case ScaleKind::e8m0: return GroupScales::e8m0;
    case ScaleKind::e4m3: return GroupScales::e4m3;
    case ScaleKind::floats: break;
  }
  if (format.block_outputs > 1) return GroupScales::per_half;
  if (scale_group(spec) == 0) return GroupScales::none;
  if (spec.scale_type == DType::float32) return GroupScales::float32;
  return spec.scale_type == DType::bfloat16 ? GroupScales::bfloat16 : GroupScales::float16;
}

}  // namespace

Layout layout_of(const PackedWeight& weight) {
  const WeightSpec& spec = weight.spec;
  const FormatInfo format = format_info(spec.format);
  Layout layout{.code = format.code, .compute = weight.compute, .gated = weight.gated};
  layout.panels = ceil_div<int64_t>(spec.out_features, layout.panel_outputs());
  layout.inputs = round_up<int64_t>(spec.in_features, input_padding);
  layout.group_inputs = scale_group(spec) != 0 ? scale_group(spec) : largest_group;
  layout.code_bits = format.code_bits;
  layout.step_bytes = panel_channels * step_inputs * layout.code_bits / 8;

  layout.group_scales = group_scales_of(spec);
  layout.has_row_scales = format.is_quantized() && layout.group_scales == GroupScales::none;
  layout.has_row_zeros = spec.has_zeros && layout.has_row_scales;
  layout.has_factors =
      layout.has_row_scales || format.has_global_scale || format.code == CodeKind::e4m3;
  if (layout.has_factors) layout.header_bytes = Layout::row_scales_offset;
  if (layout.has_row_scales) layout.header_bytes = Layout::row_zeros_offset;
  if (layout.has_row_zeros) layout.header_bytes += panel_channels;

  layout.has_group_zeros = spec.has_zeros && !layout.has_row_zeros;
  if (layout.group_scales == GroupScales::per_half) {
    layout.scale_bytes = cache_line;  // Two floats, padded so that the codes stay aligned.
  } else if (layout.group_scales != GroupScales::none) {
    layout.scale_bytes = panel_channels * element_bytes(scale_type_of(spec));
  }
  layout.group_header_bytes = layout.scale_bytes + (layout.has_group_zeros ? panel_channels : 0);
  layout.group_bytes =
      layout.group_header_bytes + layout.group_inputs / step_inputs * layout.step_bytes;
  const int64_t groups = ceil_div<int64_t>(layout.inputs, layout.group_inputs);
  layout.panel_bytes = layout.header_bytes + groups * layout.group_header_bytes +
                       layout.inputs / step_inputs * layout.step_bytes;
  return layout;
}

}  // namespace turnout::cpu
