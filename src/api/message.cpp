#include "api/message.h"

#include <initializer_list>

namespace turnout {
namespace {

template <class Enum>
std::ostream& print(std::ostream& text, Enum value, std::initializer_list<const char*> names) {
  const auto index = static_cast<size_t>(value);
  if (index < names.size()) return text << names.begin()[index];
  return text << "the unknown value " << static_cast<int32_t>(value);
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
  return print(
      text, format,
      {"float32", "bfloat16", "float16", "int4", "int8", "fp8", "fp8_block", "mxfp4", "nvfp4"});
}

std::ostream& operator<<(std::ostream& text, Compute compute) {
  return print(text, compute, {"native", "int8", "fp8", "int8_group"});
}

}  // namespace turnout
