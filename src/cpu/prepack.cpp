// Works out the layout of layout.h, and moves weights into and out of it. One loop does both.
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "core/numbers.h"
#include "core/portable.h"
#include "core/quantize.h"
#include "cpu/backend.h"
#include "cpu/layout.h"
#include "cpu/strips.h"
#include "cpu/threads.h"

namespace turnout::cpu {
namespace {

using quantization::index_of;

/// What the kernels assume of a format, besides a decoder for its kind of code.
constexpr bool kernels_can_read(FormatInfo row) {
  if (row.is_gguf()) return true;  // strips.cpp has their conditions.
  const bool is_integer = row.code == CodeKind::uint4 || row.code == CodeKind::int8;
  const bool is_mxfp4 = row.code == CodeKind::e2m1 && row.scale == ScaleKind::e8m0;
  const int groups = row.group_sizes | row.block_inputs;
  const uint32_t computes = row.computes | row.per_channel_computes;
  return groups % (is_integer ? 32 : smallest_group) == 0 && groups < 2 * largest_group &&
         (row.block_outputs == 1 || row.block_outputs == fp8_block_size) &&
         row.default_zero == (row.code == CodeKind::uint4 ? 8 : 0) &&
         (is_integer || is_mxfp4 ||
          (computes & compute_set(Compute::int8, Compute::int8_group)) == 0) &&
         !(row.reads_in_place && row.is_quantized());
}
static_assert(every_format(kernels_can_read));

GroupScales group_scales_of(const WeightSpec& spec) {
  const FormatInfo format = format_info(spec.format);
  switch (format.scale) {
    case ScaleKind::none:
    case ScaleKind::gguf: return GroupScales::none;
    case ScaleKind::e8m0: return GroupScales::e8m0;
    case ScaleKind::e4m3: return GroupScales::e4m3;
    case ScaleKind::floats: break;
  }
  if (format.block_outputs > 1) return GroupScales::per_half;
  if (scale_group(spec) == 0) return GroupScales::none;
  if (spec.scale_type == DType::float32) return GroupScales::float32;
  return spec.scale_type == DType::bfloat16 ? GroupScales::bfloat16 : GroupScales::float16;
}

enum class Direction { pack, unpack };

/// One row of a weight, and its place in a panel.
struct Channel {
  const WeightView& weight;
  const Layout& layout;
  int64_t expert;
  int64_t row;
  uint8_t* panel;
  int lane;
};

template <Direction To, class T>
void move(uint8_t* packed, void* plain, T flipped_bits = 0) {
  T value;
  std::memcpy(&value, To == Direction::pack ? plain : packed, sizeof(T));
  value = static_cast<T>(value ^ flipped_bits);
  std::memcpy(To == Direction::pack ? packed : plain, &value, sizeof(T));
}

template <class T>
T* element(const TensorView& tensor, const Channel& channel, int64_t column) {
  return static_cast<T*>(tensor.data) + index_of(tensor, channel.expert, channel.row, column);
}

/// Calls `visit(step, first_input, count)` for each step that holds codes of the row.
template <class Visit>
void for_each_step(const Channel& channel, const Visit& visit) {
  const Layout layout = channel.layout;  // A copy, which stores of bytes cannot alias.
  const int64_t inputs = channel.weight.spec.in_features;
  uint8_t* step = channel.panel + layout.header_bytes;
  for (int64_t input = 0; input < inputs; input += step_inputs, step += layout.step_bytes) {
    if ((input & (layout.group_inputs - 1)) == 0) step += layout.group_header_bytes;
    if (input + step_inputs <= inputs) {
      visit(step, input, std::integral_constant<int, step_inputs>());
    } else {
      visit(step, input, static_cast<int>(inputs - input));
    }
  }
}

template <Direction To, CodeKind Codes, class T>
void move_whole_codes(const Channel& channel) {
  T* codes = element<T>(channel.weight.codes, channel, 0);
  const int64_t stride = channel.weight.codes.strides[2];
  const int lane = channel.lane;
  for_each_step(channel, [=](uint8_t* step, int64_t first, auto count) {
    if constexpr (Codes == CodeKind::int8) {
      if (count == step_inputs && stride == 1) {  // The whole lane at once.
        return move<To, uint32_t>(step + code_offset(Codes, Compute::native, lane, 0),
                                  codes + first, int8_bias * 0x01010101U);
      }
    }
    for (int i = 0; i < count; ++i) {
      move<To>(step + code_offset(Codes, Compute::native, lane, i), codes + (first + i) * stride,
               T{Codes == CodeKind::int8 ? int8_bias : 0});
    }
  });
}

template <Direction To, Compute Type>
void move_4_bit_codes(const Channel& channel) {
  auto* codes = element<uint8_t>(channel.weight.codes, channel, 0);
  const int64_t stride = channel.weight.codes.strides[2];
  const int lane = channel.lane;
  const int shift = lane < half_channels ? 0 : 4;
  for_each_step(channel, [=](uint8_t* step, int64_t first, auto count) {
    for (int i = 0; i < count; i += 2) {
      uint8_t& both = codes[(first + i) / 2 * stride];
      uint8_t& even = step[code_offset(CodeKind::uint4, Type, lane, i)];
      uint8_t& odd = step[code_offset(CodeKind::uint4, Type, lane, i + 1)];
      if constexpr (To == Direction::pack) {
        const int plain = i + 1 < count ? both : both & 15;
        even = static_cast<uint8_t>(even | (plain & 15) << shift);
        odd = static_cast<uint8_t>(odd | plain >> 4 << shift);
      } else {
        both = static_cast<uint8_t>((even >> shift & 15) | (odd >> shift & 15) << 4);
      }
    }
  });
}

/// The four codes in the low half of `codes`, each in the byte where `code_offset` puts it.
template <Compute Type>
uint32_t spread_codes(uint32_t codes) {
  static_assert(std::endian::native == std::endian::little);
  const uint32_t pairs = is_integer(Type) ? (codes & 0xFF) | (codes & 0xFF00) << 8 : codes & 0xFFFF;
  return (pairs | pairs << (is_integer(Type) ? 4 : 12)) & 0x0F0F0F0FU;
}

/// Packs two steps of all channels at a time, in loops that the compiler vectorizes. Most of a
/// model's bytes come this way. The rows are contiguous, and of whole words.
template <Compute Type>
void pack_4_bit_panel(const uint8_t* const* rows, const Channel& first) {
  for_each_step(first, [=](uint8_t* step, int64_t input, auto) {
    if (input % (2 * step_inputs) != 0) return;
    uint32_t words[panel_channels];
    uint32_t steps[2][half_channels];
    for (int lane = 0; lane < panel_channels; ++lane) {
      std::memcpy(words + lane, rows[lane] + input / 2, sizeof(uint32_t));
    }
    for (int lane = 0; lane < half_channels; ++lane) {
      const uint32_t low = words[lane];
      const uint32_t high = words[half_channels + lane];
      steps[0][lane] = spread_codes<Type>(low) | spread_codes<Type>(high) << 4;
      steps[1][lane] = spread_codes<Type>(low >> 16) | spread_codes<Type>(high >> 16) << 4;
    }
    std::memcpy(step, steps, sizeof(steps));
  });
}

bool has_rows_of_words(const WeightView& weight) {
  return weight.codes.strides[2] == 1 && weight.spec.in_features % (2 * step_inputs) == 0;
}

template <Direction To>
void move_codes(const Channel& channel) {
  switch (channel.layout.code) {
    case CodeKind::float32: return move_whole_codes<To, CodeKind::float32, uint32_t>(channel);
    case CodeKind::bfloat16: return move_whole_codes<To, CodeKind::bfloat16, uint16_t>(channel);
    case CodeKind::float16: return move_whole_codes<To, CodeKind::float16, uint16_t>(channel);
    case CodeKind::int8: return move_whole_codes<To, CodeKind::int8, uint8_t>(channel);
    case CodeKind::e4m3: return move_whole_codes<To, CodeKind::e4m3, uint8_t>(channel);
    case CodeKind::gguf: return;  // See `move_strips`.
    case CodeKind::uint4:
    case CodeKind::e2m1: break;
  }
  if (is_integer(channel.layout.compute)) return move_4_bit_codes<To, Compute::int8>(channel);
  move_4_bit_codes<To, Compute::native>(channel);
}

/// Moves a value between element `index` of a float tensor and a packed float32.
template <Direction To>
void move_widened(uint8_t* packed, const TensorView& plain, int64_t index) {
  auto* wide = reinterpret_cast<float*>(packed);
  if constexpr (To == Direction::pack) {
    *wide = load_float(plain.data, plain.dtype, index);
  } else {
    store_float(plain.data, plain.dtype, index, *wide);
  }
}

template <Direction To>
void move_zero(uint8_t* zeros, const Channel& channel, int64_t group) {
  const uint8_t bias = channel.layout.code == CodeKind::int8 ? int8_bias : 0;
  move<To>(zeros + channel.lane, element<uint8_t>(channel.weight.zeros, channel, group), bias);
}

template <Direction To>
void move_group_header(const Channel& channel, int64_t group) {
  const Layout& layout = channel.layout;
  const TensorView& scales = channel.weight.scales;
  uint8_t* header = channel.panel + layout.group_offset(group);
  if (layout.group_scales == GroupScales::per_half) {
    // Each half of a panel gets a copy of its block's scale. Unpacking reads the first copy only.
    if (channel.row % (To == Direction::pack ? half_channels : fp8_block_size) != 0) return;
    move_widened<To>(header + channel.lane / half_channels * 4, scales,
                     index_of(scales, channel.expert, channel.row / fp8_block_size, group));
  } else if (element_bytes(scales.dtype) == 4) {
    move<To, uint32_t>(header + channel.lane * 4, element<uint32_t>(scales, channel, group));
  } else if (element_bytes(scales.dtype) == 2) {
    move<To, uint16_t>(header + channel.lane * 2, element<uint16_t>(scales, channel, group));
  } else {
    move<To, uint8_t>(header + channel.lane, element<uint8_t>(scales, channel, group));
  }
  if (layout.has_group_zeros) move_zero<To>(header + layout.scale_bytes, channel, group);
}

bool has_fp8_nan(const Channel& channel) {
  const auto* codes = element<uint8_t>(channel.weight.codes, channel, 0);
  const int64_t stride = channel.weight.codes.strides[2];
  uint8_t largest = 0;
  for (int64_t i = 0; i < channel.weight.spec.in_features; ++i) {
    largest = std::max(largest, static_cast<uint8_t>(codes[i * stride] | 0x80));
  }
  return largest == 0xFF;
}

template <Direction To>
void move_panel_header(const Channel& channel) {
  const Layout& layout = channel.layout;
  const WeightView& weight = channel.weight;
  uint8_t* factor = channel.panel + channel.lane * 4;
  if (layout.has_row_scales) {
    move_widened<To>(factor + Layout::row_scales_offset, weight.scales,
                     index_of(weight.scales, channel.expert, channel.row, 0));
  }
  if (layout.has_row_zeros) move_zero<To>(channel.panel + Layout::row_zeros_offset, channel, 0);
  if (format_info(weight.spec.format).has_global_scale) {
    if (To == Direction::unpack && channel.row != 0) return;
    move_widened<To>(factor, weight.global_scales,
                     channel.expert * weight.global_scales.strides[0]);
  } else if (To == Direction::pack) {
    float value = 1.0F;
    if (layout.has_row_scales) std::memcpy(&value, factor + Layout::row_scales_offset, 4);
    if (weight.codes.dtype == DType::float8_e4m3 && has_fp8_nan(channel)) {
      value = std::numeric_limits<float>::quiet_NaN();
    }
    std::memcpy(factor, &value, 4);
  }
}

template <Direction To>
void move_headers(const Channel& channel) {
  const Layout& layout = channel.layout;
  if (layout.has_factors) move_panel_header<To>(channel);
  if (layout.group_scales == GroupScales::none) return;
  const int64_t groups = ceil_div<int64_t>(channel.weight.spec.in_features, layout.group_inputs);
  for (int64_t group = 0; group < groups; ++group) move_group_header<To>(channel, group);
}

template <Direction To>
void move_strips(uint8_t* panel, const Layout& layout, const WeightView& weight,
                 const WeightView* gate, int64_t index) {
  for (int half = 0; half < 2; panel += layout.strip_bytes[half++]) {
    const WeightView& source = half == 1 && gate != nullptr ? *gate : weight;
    const int64_t expert = index / layout.panels;
    const int64_t first_row = index % layout.panels * layout.panel_outputs() +
                              (gate == nullptr ? half * half_channels : 0);
    To == Direction::pack ? pack_strip(panel, source, expert, first_row)
                          : unpack_strip(source, expert, first_row, panel);
  }
}

template <Direction To>
void move_weight(const PackedWeight& packed, const WeightView& weight, const WeightView* gate,
                 const Resources& resources) {
  const Layout layout = layout_of(packed);
  const int64_t panels = packed.spec.experts * layout.panels;
  const int width = layout.panel_outputs();
  const bool by_words = To == Direction::pack && layout.code_bits == 4 &&
                        has_rows_of_words(weight) && (gate == nullptr || has_rows_of_words(*gate));
  const int threads = thread_count(resources, static_cast<double>(panels * layout.panel_bytes));
  in_parallel(threads, [&] {
#pragma omp for schedule(guided) nowait
    for (int64_t index = 0; index < panels; ++index) {
      uint8_t* panel = static_cast<uint8_t*>(packed.data) + index * layout.panel_bytes;
      if (layout.code == CodeKind::gguf) {
        // Two strips of different formats may leave the end of their panel unused.
        if (To == Direction::pack)
          std::memset(panel + layout.panel_bytes - cache_line, 0, cache_line);
        move_strips<To>(panel, layout, weight, gate, index);
        continue;
      }
      if (To == Direction::pack) std::memset(panel, 0, static_cast<size_t>(layout.panel_bytes));
      const int64_t first_row = index % layout.panels * width;
      const auto channel = [&](int lane) {
        const WeightView& source = lane < width ? weight : *gate;
        return Channel{source, layout, index / layout.panels, first_row + lane % width,
                       panel,  lane};
      };
      const bool at_once = by_words && first_row + width <= packed.spec.out_features;
      const uint8_t* rows[panel_channels];
      for (int lane = 0; lane < panel_channels; ++lane) {
        const Channel each = channel(lane);
        if (each.row >= packed.spec.out_features) continue;
        move_headers<To>(each);
        if (at_once) {
          rows[lane] = element<uint8_t>(each.weight.codes, each, 0);
        } else {
          move_codes<To>(each);
        }
      }
      if (!at_once) continue;
      is_integer(layout.compute) ? pack_4_bit_panel<Compute::int8>(rows, channel(0))
                                 : pack_4_bit_panel<Compute::native>(rows, channel(0));
    }
  });
}

/// Streaming through huge pages spares a page walk every 4 KiB. It is only advice, so may fail.
void ask_for_huge_pages([[maybe_unused]] const PackedWeight& packed) {
#ifdef MADV_HUGEPAGE
  const auto start = reinterpret_cast<uintptr_t>(packed.data);
  const auto bytes = static_cast<uintptr_t>(packed.spec.experts * layout_of(packed).expert_bytes());
  const uintptr_t first = round_up(start, huge_page_bytes);
  const uintptr_t end = (start + bytes) / huge_page_bytes * huge_page_bytes;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

Layout layout_of_strips(const PackedWeight& weight) {
  Layout layout{.code = CodeKind::gguf, .compute = weight.compute, .gated = weight.gated};
  layout.panels = ceil_div<int64_t>(weight.spec.out_features, layout.panel_outputs());
  layout.inputs = round_up<int64_t>(weight.spec.in_features, run_inputs);
  layout.group_inputs = largest_group;
  for (int half = 0; half < 2; ++half) {
    layout.strip_formats[half] =
        strip_format((half == 0 ? weight.spec : weight.gate_spec()).format);
    const GgufBlock block = format_info(layout.strip_formats[half]).gguf;
    layout.strip_bytes[half] = layout.inputs / block.inputs * block.bytes * half_channels;
  }
  layout.panel_bytes = round_up<int64_t>(layout.strip_bytes[0] + layout.strip_bytes[1], cache_line);
  return layout;
}

}  // namespace

Layout layout_of(const PackedWeight& weight) {
  const WeightSpec& spec = weight.spec;
  if (has_strips(spec.format, weight.compute)) return layout_of_strips(weight);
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

size_t CpuBackend::packed_expert_bytes(const PackedWeight& weight) const {
  return static_cast<size_t>(layout_of(weight).expert_bytes());
}

void CpuBackend::prepack(const PackedWeight& packed, const WeightView& weight,
                         const WeightView* gate, const Resources& resources) const {
  ask_for_huge_pages(packed);
  move_weight<Direction::pack>(packed, weight, gate, resources);
}

void CpuBackend::unpack(const WeightView& weight, const WeightView* gate,
                        const PackedWeight& packed, const Resources& resources) const {
  move_weight<Direction::unpack>(packed, weight, gate, resources);
}

}  // namespace turnout::cpu
