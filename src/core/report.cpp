#include "core/report.h"

#include <utility>

namespace turnout {
namespace {

thread_local int open_reports = 0;
thread_local std::string lines;

void add_number(const char* name, int value) {
  if (value != 0) lines.append(", \"").append(name).append("\": ").append(std::to_string(value));
}

}  // namespace

void report_kernel(const KernelChoice& choice) {
  if (open_reports == 0) return;
  lines.append(R"({"kernel": ")")
      .append(choice.kernel)
      .append(R"(", "family": ")")
      .append(choice.family);
  if (choice.schedule != GemmSchedule::automatic) {
    lines.append(R"(", "schedule": ")").append(schedule_names[static_cast<int>(choice.schedule)]);
  }
  lines += '"';
  add_number("tile_tokens", choice.tile_tokens);
  add_number("tile_channels", choice.tile_channels);
  add_number("warpgroups", choice.warpgroups);
  add_number("stages", choice.stages);
  add_number("cluster", choice.cluster);
  add_number("ctas", choice.ctas);
  lines += choice.gathers ? ", \"gathers\": true}\n" : "}\n";
}

std::string switch_report(bool open) {
  open_reports += open ? 1 : -1;
  return open_reports == 0 ? std::exchange(lines, {}) : lines;
}

}  // namespace turnout
