#include "cpu/layout.h"

#include "core/portable.h"

namespace turnout::cpu {
namespace {

int code_bits_of(Format format) {
  switch (format) {
    case Format::float32: return 32;
    case Format::bfloat16:
    case Format::float16: return 16;
    case Format::int8:
    case Format::fp8:
    case Format::fp8_block: return 8;
    default: return 4;
  }
}

int group_inputs_of(const WeightSpec& spec) {
  if (spec.format == Format::mxfp4) return 32;
  if (spec.format == Format::nvfp4) return 16;
  return spec.group_size != 0 ? spec.group_size : largest_group;
}

GroupScales group_scales_of(const WeightSpec& spec) {
  if (spec.format == Format::mxfp4) return GroupScales::e8m0;
  if (spec.format == Format::nvfp4) return GroupScales::e4m3;
  if (spec.format == Format::fp8_block) return GroupScales::per_half;
  if (spec.group_size == 0) return GroupScales::none;
  if (spec.scale_type == DType::float32) return GroupScales::float32;
  return spec.scale_type == DType::bfloat16 ? GroupScales::bfloat16 : GroupScales::float16;
}

int scale_bytes_of(GroupScales scales) {
  switch (scales) {
    case GroupScales::none: return 0;
    case GroupScales::float32: return panel_channels * 4;
    case GroupScales::bfloat16:
    case GroupScales::float16: return panel_channels * 2;
    default: return cache_line;
  }
}

}  // namespace

Layout layout_of(const PackedWeight& weight) {
  const WeightSpec& spec = weight.spec;
  Layout layout{.format = spec.format, .compute = weight.compute, .gated = weight.gated};
  layout.panels = ceil_div<int64_t>(spec.out_features, layout.panel_outputs());
  layout.inputs = round_up<int64_t>(spec.in_features, input_padding);
  layout.group_inputs = group_inputs_of(spec);
  layout.code_bits = code_bits_of(spec.format);
  layout.step_bytes = panel_channels * step_inputs * layout.code_bits / 8;

  layout.group_scales = group_scales_of(spec);
  layout.has_row_scales = layout.code_bits <= 8 && layout.group_scales == GroupScales::none;
  layout.has_row_zeros = spec.has_zeros && layout.has_row_scales;
  layout.has_factors =
      layout.has_row_scales || spec.format == Format::nvfp4 || spec.format == Format::fp8_block;
  if (layout.has_factors) layout.header_bytes = Layout::row_scales_offset;
  if (layout.has_row_scales) layout.header_bytes = Layout::row_zeros_offset;
  if (layout.has_row_zeros) layout.header_bytes += panel_channels;

  layout.has_group_zeros = spec.has_zeros && !layout.has_row_zeros;
  layout.scale_bytes = scale_bytes_of(layout.group_scales);
  layout.group_header_bytes = layout.scale_bytes + (layout.has_group_zeros ? panel_channels : 0);
  layout.group_bytes =
      layout.group_header_bytes + layout.group_inputs / step_inputs * layout.step_bytes;
  const int64_t groups = ceil_div<int64_t>(layout.inputs, layout.group_inputs);
  layout.panel_bytes = layout.header_bytes + groups * layout.group_header_bytes +
                       layout.inputs / step_inputs * layout.step_bytes;
  return layout;
}

}  // namespace turnout::cpu
