// Private: lets a thread learn which kernels its calls chose, and in which configuration.
#pragma once

#include <string>

#include "core/tuning.h"

namespace turnout {

/// What does not apply to a kernel stays zero.
struct KernelChoice {
  const char* kernel;  ///< "decode"; the GEMMs "up", "down" and "linear"; or the CPU's "layer".
  const char* family;  ///< A GPU's kernel family, or the CPU's instruction set.
  GemmSchedule schedule = GemmSchedule::automatic;
  int tile_tokens = 0;    ///< The most that one CTA multiplies at once.
  int tile_channels = 0;  ///< Gate and up channels both count.
  int warpgroups = 0;     ///< Of math.
  int stages = 0;
  int cluster = 0;
  int ctas = 0;
  bool gathers = false;
};

/// Only tests a flag, unless the calling thread has a report open.
void report_kernel(const KernelChoice& choice);

/// Opens or closes a report, and reports may nest. Returns a line of JSON for each kernel since the
/// outermost one was opened.
std::string switch_report(bool open);

}  // namespace turnout
