#include "core/tuning.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "turnout/error.h"

namespace turnout {
namespace {

thread_local Tuning current;

int* gemm_field(GemmTuning& gemm, std::string_view name) {
  if (name == "schedule") return &gemm.schedule;
  if (name == "warpgroups") return &gemm.warpgroups;
  if (name == "width") return &gemm.width;
  if (name == "stages") return &gemm.stages;
  if (name == "blocks_per_sm") return &gemm.blocks_per_sm;
  if (name == "band") return &gemm.band;
  return nullptr;
}

int* integer_field(Tuning& tuning, std::string_view name) {
  if (name.starts_with("up.")) return gemm_field(tuning.up, name.substr(3));
  if (name.starts_with("down.")) return gemm_field(tuning.down, name.substr(5));
  if (name == "plan_chunk_tokens") return &tuning.plan_chunk_tokens;
  if (name == "pairs") return &tuning.pairs;
  if (name == "input") return &tuning.input;
  if (name == "launches") return &tuning.launches;
  if (name == "decode_blocks") return &tuning.decode_blocks;
  if (name == "decode_stages") return &tuning.decode_stages;
  return nullptr;
}

void apply(Tuning& tuning, std::string_view setting) {
  const size_t equals = setting.find('=');
  const std::string_view name = setting.substr(0, equals);
  const std::string_view value = setting.substr(std::min(name.size() + 1, setting.size()));
  if (name == "cpu_isa") {
    tuning.cpu_isa = value;
    return;
  }
  int* field = integer_field(tuning, name);
  if (field == nullptr) {
    throw ValueError("tuning has no setting \"" + std::string(name) +
                     "\"; src/core/tuning.h has the names, such as cpu_isa and up.width");
  }
  const char* end = value.data() + value.size();
  const auto [stop, error] = std::from_chars(value.data(), end, *field);
  if (error != std::errc() || stop != end || *field < 0) {
    throw ValueError("tuning setting " + std::string(name) + " is \"" + std::string(value) +
                     "\"; use a whole number, or 0 to leave the choice to the rule");
  }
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
