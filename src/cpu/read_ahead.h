// Lets idle threads fetch experts into their own caches, before a call that will probably use them.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "turnout/experts.h"

namespace turnout::cpu {

/// Fetches the packed experts `ids` in their order, until `must_stop`. Returns those that it has
/// begun, for `LayerCall::read_ahead`. That call must come from the same thread, for the same team.
std::span<const int32_t> read_ahead(const Experts& experts, std::span<const int32_t> ids,
                                    int threads, const std::function<bool()>& must_stop);

}  // namespace turnout::cpu
