#include "cuda/weights/layout.h"

#include "core/formats.h"

namespace turnout::cuda {
namespace {

Order code_order(CodeKind code, Compute compute) {
  const bool native = compute == Compute::native;
  switch (code) {
    case CodeKind::uint4:
    case CodeKind::e2m1: return native ? Order::nibbles_to_16 : Order::nibbles_to_8;
    case CodeKind::int8:
    case CodeKind::e4m3: return native ? Order::bytes_to_16 : Order::tile;
    case CodeKind::gguf: return Order::nibbles_to_16;
    case CodeKind::float32:
    case CodeKind::bfloat16:
    case CodeKind::float16: break;
  }
  return Order::tile;
}

/// A scale that serves 256 inputs stands in both of their blocks.
BlockLayout gguf_block_layout(const FormatInfo& format) {
  const GgufBlock& source = format.gguf;
  const bool has_subs = source.sub_scales != SubScales::none;
  BlockLayout block = {.scale_offset = code_bytes / 8 * format.code_bits,
                       .groups = has_subs ? 1 : block_spans,
                       .scale_pair_bytes = 4,
                       .scale_type = DType::float16};
  if (source.has_minimums()) block.zero_offset = block.scale_at(block.groups, 0);
  block.bytes = block.sub_offset();
  if (has_subs) block.bytes += source.sub_scales == SubScales::int8 ? 128 * 4 : 128 * 3;
  return block;
}

GgufReading gguf_reading(const FormatInfo& format, const BlockLayout& block) {
  const bool has_subs = format.gguf.sub_scales != SubScales::none;
  return {.scale_offset = block.scale_offset,
          .minimum_offset = block.zero_offset,
          .span_stride = has_subs ? 0 : block.scale_at(1, 0) - block.scale_offset,
          .sub_offset = has_subs ? block.sub_offset() : 0,
          .sub_mask = has_subs ? ~0U : 0,
          .fixed_subs = has_subs ? 0 : 0x041041U,
          .minimum_mask = block.zero_offset != 0 ? ~0U : 0,
          .minimum_signs = has_subs ? 0x80008000 : 0,
          .centre_over_zero = static_cast<float>((1 << (format.code_bits - 1)) - format.gguf.zero)};
}

BlockLayout block_layout(const WeightSpec& spec, const FormatInfo& format) {
  if (format.is_gguf()) return gguf_block_layout(format);
  BlockLayout block;
  block.bytes = format.code_bits == 4 ? nibble_code_bytes : code_bytes;
  if (format.block_outputs > 1) {
    block.scale_offset = block.bytes;
    block.bytes += 32;  // Two floats, padded to a sector.
  } else if (const int group = scale_group(spec); group != 0) {
    block.groups = block_spans * span_inputs / group;
    block.scale_type = scale_type_of(spec);
    block.scale_pair_bytes = 2 * element_bytes(block.scale_type);
    block.scale_offset = block.bytes;
    block.bytes = block.scale_at(block.groups, 0);
  }
  if (spec.has_zeros) {
    block.zero_offset = block.bytes;
    block.bytes = block.zero_at(block.groups, 0);
  }
  return block;
}

}  // namespace

WeightSpec in_own_format(const WeightSpec& spec) {
  WeightSpec own = spec;
  if (spec.format == Format::gguf_mxfp4) own.format = Format::mxfp4;
  if (spec.format == Format::q8_0) {
    own.format = Format::int8;
    own.group_size = span_inputs;
    own.scale_type = DType::float16;
  }
  return own;
}

bool has_q6_k_companion(Format format) {
  return format_info(format).is_gguf() && format != Format::q6_k;
}

WeightLayout weight_layout(const PackedWeight& weight) {
  const WeightSpec& spec = weight.spec;
  const FormatInfo format = format_info(spec.format);
  WeightLayout layout;
  layout.order = code_order(format.code, weight.compute);
  layout.block = block_layout(spec, format);
  if (const InPlace& place = weight.in_place; place.present) {
    layout.order = place.input_stride == 1 ? Order::strided_rows : Order::strided_columns;
    const bool alternates = place.input_stride != 1 && place.output_stride == 2;
    if (weight.gated) layout.gate = alternates ? GatePlace::alternating : GatePlace::first_half;
  }
  if (format.code == CodeKind::e2m1) {
    layout.recoding = Recoding::scramble_fp4;
  } else if (format.code == CodeKind::uint4 && weight.compute == Compute::fp8 &&
             layout.block.is_symmetric_group()) {
    layout.recoding = Recoding::sign_code;
  }
  layout.block_inputs =
      format.code_bits >= 16 ? 1024 / format.code_bits : block_spans * span_inputs;
  layout.blocks = static_cast<int32_t>(ceil_div<int64_t>(spec.in_features, layout.block_inputs));
  layout.panels = static_cast<int32_t>(
      ceil_div<int64_t>(spec.out_features * (weight.gated ? 2 : 1), panel_rows));
  int64_t bytes = layout.block_at(0, layout.panels, 0);
  if (format.has_scales() && format.block_outputs == 1 && spec.group_size == 0) {
    layout.factor_offset = bytes;
    bytes = layout.kept_at(0, layout.panels * panel_rows);
  }
  layout.expert_bytes = round_up<int64_t>(bytes, 128);
  return layout;
}

GroupReading group_reading(Format format, const WeightLayout& layout) {
  const BlockLayout& block = layout.block;
  GroupReading reading = {.has_halves = layout.gate == GatePlace::first_half};
  for (int span = 0; span < block_spans; ++span) {
    reading.scale_offsets[span] = block.scale_at(span * block.groups / block_spans, 0);
    reading.zero_offsets[span] = block.zero_at(span * block.groups / block_spans, 0);
  }
  const bool is_float32 = block.scale_type == DType::float32;
  reading.pair_bytes = block.scale_pair_bytes;
  reading.second_word = is_float32 ? 4 : 0;
  reading.selectors[0] = block.scale_offset == 0 ? 0x7654 : (is_float32 ? 0x3210 : 0x1044);
  reading.selectors[1] = is_float32 ? reading.selectors[0] : 0x3244;
  reading.is_float16 = block.scale_type == DType::float16;
  reading.zero_mask = block.zero_offset != 0 ? 0xFFFF : 0;
  const FormatInfo info = format_info(format);
  const int fixed_zero = info.default_zero + (info.code_bits == 8 ? 128 : 0);  // As packed.
  reading.fixed_zeros = block.zero_offset != 0 ? 0 : fixed_zero * 0x0101;
  if (info.is_gguf()) reading.gguf = gguf_reading(info, block);
  return reading;
}

}  // namespace turnout::cuda
