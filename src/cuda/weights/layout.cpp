#include "cuda/weights/layout.h"

namespace turnout::cuda {
namespace {

bool has_nibbles(Format format) {
  return format == Format::int4 || format == Format::mxfp4 || format == Format::nvfp4;
}

bool is_16_bit(Format format) { return format == Format::bfloat16 || format == Format::float16; }

Order code_order(Format format, Compute compute) {
  const bool native = compute == Compute::native;
  if (has_nibbles(format)) return native ? Order::nibbles_to_16 : Order::nibbles_to_8;
  return native && !is_16_bit(format) ? Order::bytes_to_16 : Order::tile;
}

BlockLayout block_layout(const WeightSpec& spec) {
  BlockLayout block;
  block.bytes = has_nibbles(spec.format) ? nibble_code_bytes : code_bytes;
  const bool byte_scales = spec.format == Format::mxfp4 || spec.format == Format::nvfp4;
  if (spec.format == Format::fp8_block) {
    block.scale_offset = block.bytes;
    block.bytes += 32;  // Two floats, padded to a sector.
  } else if (byte_scales || spec.group_size != 0) {
    const int group = byte_scales ? (spec.format == Format::mxfp4 ? 32 : 16) : spec.group_size;
    block.groups = block_spans * span_inputs / group;
    block.scale_type = byte_scales ? DType::uint8 : spec.scale_type;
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

WeightLayout weight_layout(const PackedWeight& weight) {
  const WeightSpec& spec = weight.spec;
  WeightLayout layout;
  layout.order = code_order(spec.format, weight.compute);
  layout.block = block_layout(spec);
  if (const InPlace& place = weight.in_place; place.present) {
    layout.order = place.input_stride == 1 ? Order::strided_rows : Order::strided_columns;
    const bool alternates = place.input_stride != 1 && place.output_stride == 2;
    if (weight.gated) layout.gate = alternates ? GatePlace::alternating : GatePlace::first_half;
  }
  if (spec.format == Format::mxfp4 || spec.format == Format::nvfp4) {
    layout.recoding = Recoding::scramble_fp4;
  } else if (spec.format == Format::int4 && weight.compute == Compute::fp8 &&
             layout.block.is_symmetric_group()) {
    layout.recoding = Recoding::sign_code;
  }
  layout.block_inputs = is_16_bit(spec.format) ? 64 : block_spans * span_inputs;
  layout.blocks = static_cast<int32_t>(ceil_div<int64_t>(spec.in_features, layout.block_inputs));
  layout.panels = static_cast<int32_t>(
      ceil_div<int64_t>(spec.out_features * (weight.gated ? 2 : 1), panel_rows));
  int64_t bytes = layout.block_at(0, layout.panels, 0);
  if (!is_16_bit(spec.format) && spec.format != Format::fp8_block && spec.group_size == 0) {
    layout.factor_offset = bytes;
    bytes = layout.kept_at(0, layout.panels * panel_rows);
  }
  layout.expert_bytes = round_up<int64_t>(bytes, 128);
  return layout;
}

}  // namespace turnout::cuda
