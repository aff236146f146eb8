#include "api/message.h"

#include <initializer_list>
#include <vector>

namespace turnout {
namespace {

template <class Enum>
std::ostream& print_unknown(std::ostream& text, Enum value) {
  return text << "the unknown value " << static_cast<int32_t>(value);
}

template <class Enum>
std::ostream& print(std::ostream& text, Enum value, std::initializer_list<const char*> names) {
  const auto index = static_cast<size_t>(value);
  return index < names.size() ? text << names.begin()[index] : print_unknown(text, value);
}

}  // namespace

std::ostream& operator<<(std::ostream& text, Sizes sizes) {
  const char* separator = "";
  text << '[';
  for (const int64_t size : sizes.values) {
    text << separator;
    size == any_size ? text << "any" : text << size;
    separator = ", ";
  }
  return text << ']';
}

std::ostream& operator<<(std::ostream& text, DType type) {
  return print(
      text, type,
      {"float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "uint8", "int32", "int64"});
}

std::ostream& operator<<(std::ostream& text, Device device) {
  print(text, device.type, {"cpu", "cuda"});
  return device == Device{} ? text : text << ':' << device.index;
}

std::ostream& operator<<(std::ostream& text, Format format) {
  const char* name = format_info(format).name;
  return name != nullptr ? text << name : print_unknown(text, format);
}

std::ostream& operator<<(std::ostream& text, Compute compute) {
  const auto index = static_cast<size_t>(compute);
  return index < compute_count ? text << compute_names[index] : print_unknown(text, compute);
}

std::ostream& operator<<(std::ostream& text, CodeKind kind) {
  return print(text, kind,
               {"float32", "bfloat16", "float16", "uint4", "int8", "e4m3", "e2m1", "gguf"});
}

std::ostream& operator<<(std::ostream& text, ScaleKind kind) {
  return print(text, kind, {"none", "floats", "e8m0", "e4m3", "gguf"});
}

std::string formats_where(const std::function<bool(const FormatInfo&)>& keep) {
  std::vector<const char*> names;
  for (int code = 0; code < format_count; ++code) {
    if (const FormatInfo row = format_info(Format{code}); keep(row)) names.push_back(row.name);
  }
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    text.append(i == 0 ? "" : i + 1 < names.size() ? ", " : " or ").append(names[i]);
  }
  return text;
}

}  // namespace turnout
