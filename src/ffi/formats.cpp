#include "ffi/formats.h"

#include <sstream>
#include <type_traits>

#include "api/message.h"
#include "core/formats.h"

namespace turnout::ffi {
namespace {

/// An enum is written as its name.
template <class Value>
std::string field(const char* key, const Value& value) {
  const char* quote = std::is_enum_v<Value> ? "\"" : "";
  std::ostringstream json;
  json << std::boolalpha << '"' << key << "\": " << quote << value << quote << ", ";
  return json.str();
}

/// Takes items that each end in a comma and a space.
std::string enclosed(char open, const std::string& items, char close) {
  return open + items.substr(0, items.size() - 2) + close;
}

std::string computes_json(Format format) {
  std::string items;
  for (int number = 0; number < compute_count; ++number) {
    const Compute compute{number};
    if (!supports({.format = format}, compute)) continue;
    const ActivationQuantization quantization = activation_quantization(format, compute);
    const bool per_channel = (format_info(format).per_channel_computes & compute_set(compute)) != 0;
    const std::string fields = field("name", compute) + field("number", number) +
                               field("group", quantization.group) +
                               field("needs_per_channel", per_channel) +
                               field("takes_given_scales", takes_given_scales(compute)) +
                               field("takes_static_scales", quantization.takes_static_scales());
    items += enclosed('{', fields, '}') + ", ";
  }
  return enclosed('[', items, ']');
}

}  // namespace

std::string format_table_json() {
  std::string items;
  for (int number = 0; number < format_count; ++number) {
    const Format format{number};
    const FormatInfo row = format_info(format);
    const std::string fields =
        field("name", format) + field("number", number) + field("code", row.code) +
        field("code_bits", row.code_bits) + field("code_type", row.code_type) +
        field("scale", row.scale) + field("scale_type", scale_type_of({.format = format})) +
        field("group_sizes", row.group_sizes) + field("block_inputs", row.block_inputs) +
        field("block_outputs", row.block_outputs) +
        field("has_zero_point", row.offset == OffsetKind::zero_point) +
        field("default_zero", row.default_zero) + field("has_global_scale", row.has_global_scale) +
        field("quantizes_per_tensor", row.quantizes_per_tensor()) +
        field("computes", computes_json(format));
    items += enclosed('{', fields, '}') + ", ";
  }
  return enclosed('[', items, ']');
}

}  // namespace turnout::ffi
