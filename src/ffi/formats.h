// The format table, as Python reads it.
#pragma once

#include <string>

namespace turnout::ffi {

/// The rows of core/formats.h as a JSON list, in the order of Format's values. The keys are the
/// fields of `Format` and `Compute` in python/turnout/_weights/formats.py.
std::string format_table_json();

}  // namespace turnout::ffi
