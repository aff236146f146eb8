// Builds error messages. Nothing here runs unless a check has failed.
#pragma once

#include <cstdint>
#include <functional>
#include <ostream>
#include <span>
#include <sstream>
#include <string>

#include "core/formats.h"
#include "turnout/error.h"
#include "turnout/tensor.h"

namespace turnout {

/// In a required shape: any size will do.
inline constexpr int64_t any_size = -1;

struct Sizes {
  std::span<const int64_t> values;
};

inline Sizes shape_of(const TensorView& tensor) { return {{tensor.shape, size_t(tensor.rank)}}; }
inline Sizes strides_of(const TensorView& tensor) {
  return {{tensor.strides, size_t(tensor.rank)}};
}

std::ostream& operator<<(std::ostream& text, Sizes sizes);
std::ostream& operator<<(std::ostream& text, DType type);
std::ostream& operator<<(std::ostream& text, Device device);
std::ostream& operator<<(std::ostream& text, Format format);
std::ostream& operator<<(std::ostream& text, Compute compute);
std::ostream& operator<<(std::ostream& text, CodeKind kind);
std::ostream& operator<<(std::ostream& text, ScaleKind kind);

/// The formats whose row passes `keep`, as in "int4, fp8 or fp8_block".
std::string formats_where(const std::function<bool(const FormatInfo&)>& keep);

/// Throws with the parts printed one after another.
template <class Error = ValueError, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Parts... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw Error(text.str());
}

}  // namespace turnout
