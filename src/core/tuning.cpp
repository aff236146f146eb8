#include "core/tuning.h"

#include <algorithm>
#include <charconv>
#include <span>
#include <utility>

#include "turnout/error.h"

namespace turnout {
namespace {

thread_local Tuning current;

struct Setting {
  std::string_view name;
  std::string_view value;

  [[noreturn]] void refuse(const std::string& remedy) const {
    throw ValueError("tuning setting " + std::string(name) + " is \"" + std::string(value) +
                     "\"; " + remedy);
  }

  void read(int& field) const {
    const char* end = value.data() + value.size();
    const auto [stop, error] = std::from_chars(value.data(), end, field);
    if (error != std::errc() || stop != end || field < 0) {
      refuse("use a whole number, or 0 to leave the choice to the rule");
    }
  }

  template <class Enum>
  void read(Enum& field, std::span<const char* const> names) const {
    const auto found = std::find(names.begin(), names.end(), value);
    field = static_cast<Enum>(found - names.begin());
    if (found != names.end()) return;
    std::string remedy = "use one of:";
    for (const char* known : names) remedy.append(" ").append(known);
    refuse(remedy);
  }
};

void apply(Tuning& tuning, std::string_view text) {
  const std::string_view name = text.substr(0, text.find('='));
  const Setting setting = {name, text.substr(std::min(name.size() + 1, text.size()))};
  if (name.starts_with("up.") || name.starts_with("down.")) {
    GemmTuning& gemm = name.starts_with("up.") ? tuning.up : tuning.down;
    const std::string_view field = name.substr(name.find('.') + 1);
    if (field == "schedule") return setting.read(gemm.schedule, schedule_names);
    if (field == "warpgroups") return setting.read(gemm.warpgroups);
    if (field == "width") return setting.read(gemm.width);
    if (field == "stages") return setting.read(gemm.stages);
    if (field == "ctas_per_sm") return setting.read(gemm.ctas_per_sm);
    if (field == "swizzle_group") return setting.read(gemm.swizzle_group);
  }
  if (name == "plan_chunk_tokens") return setting.read(tuning.plan_chunk_tokens);
  if (name == "router_tile") return setting.read(tuning.router_tile);
  if (name == "cluster") return setting.read(tuning.cluster);
  if (name == "input") return setting.read(tuning.input, input_names);
  if (name == "path") return setting.read(tuning.path, path_names);
  if (name == "decode_ctas") return setting.read(tuning.decode_ctas);
  if (name == "decode_stages") return setting.read(tuning.decode_stages);
  if (name == "cpu_nodes") return setting.read(tuning.cpu_nodes);
  if (name != "cpu_isa") {
    throw ValueError("tuning has no setting \"" + std::string(name) +
                     "\"; src/core/tuning.h has the names, such as cpu_isa and up.width");
  }
  tuning.cpu_isa = setting.value;
}

}  // namespace

const Tuning& tuning() { return current; }

void set_tuning(std::string_view text) {
  Tuning parsed;
  while (!text.empty()) {
    const std::string_view setting = text.substr(0, text.find_first_of(" \t\n"));
    if (!setting.empty()) apply(parsed, setting);
    text.remove_prefix(std::min(setting.size() + 1, text.size()));
  }
  current = std::move(parsed);
}

}  // namespace turnout
