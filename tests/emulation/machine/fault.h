// How a launch fails.
#pragma once

#include <sstream>
#include <stdexcept>

namespace turnout::emulation {

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Ends the launch, with a report made of `parts`. The scheduler adds which thread was running.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fault(Parts... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw Fault(text.str());
}

}  // namespace turnout::emulation
