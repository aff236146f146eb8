// A whole eager call of a layer in one crossing from Python. Tensors keep their leading dimensions,
// and scratch memory comes from torch's allocator without passing through Python.
//
// Both return false, with `out` unwritten, for a call that they refuse or have no memory for.
// Python then takes the general way, which copies what must be copied and words the errors.
#pragma once

#include "ffi/reader.h"

namespace turnout::ffi {

bool eager_experts(Reader& read);
bool eager_moe(Reader& read);

}  // namespace turnout::ffi
