// Kernels with known mistakes, which show that the emulation notices them.
#pragma once

#include <functional>
#include <map>
#include <string>

namespace turnout::mistakes {

/// Each runs once and returns whether its result is right, or throws DeviceError.
using Scenarios = std::map<std::string, std::function<bool()>>;

/// Includes "none", which makes no mistake.
Scenarios pipeline_scenarios();
Scenarios rule_scenarios();

}  // namespace turnout::mistakes
