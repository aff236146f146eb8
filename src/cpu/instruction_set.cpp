// Finds out which instruction sets this CPU has, and chooses one.
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "core/tuning.h"
#include "cpu/kernels.h"
#include "turnout/error.h"

namespace turnout::cpu {
namespace {

/// Slowest first.
struct Available {
  std::array<InstructionSet, 4> sets = {};
  size_t count = 0;

  void add(const InstructionSet& set) { sets[count++] = set; }
  std::span<const InstructionSet> all() const { return {sets.data(), count}; }
};

Available detect() {
  Available available;
  available.add({"portable", &portable_kernels, false});
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return available;
  available.add({"avx2", &avx2_kernels, false});
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512vnni")) {
    return available;
  }
  const bool has_bfloat16 = __builtin_cpu_supports("avx512bf16") != 0;
  available.add({"avx512", &avx512_kernels, has_bfloat16});
  if (has_bfloat16 && request_amx()) available.add({"amx", &amx_kernels, true});
#elif defined(__aarch64__) && defined(__linux__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) available.add({"neon", &neon_kernels, false});
#endif
  return available;
}

const Available& available() {
  static const Available detected = detect();
  return detected;
}

std::string available_names() {
  std::string names;
  for (const InstructionSet& set : available().all()) {
    if (!names.empty()) names += ", ";
    names += set.name;
  }
  return names;
}

/// AMX loads its operands from memory, so weights that need decoding take a pass through L1 first.
/// For a few rows, that is up to three times slower than AVX-512. The choice cannot depend on the
/// number of rows, because the two round differently and results must be batch-invariant.
bool suits_amx(const PackedWeight& weight) {
  const CodeKind code = format_info(weight.spec.format).code;
  return code == CodeKind::bfloat16 || (code == CodeKind::int8 && weight.compute == Compute::int8);
}

const InstructionSet& widest_or_forced() {
  const std::string& name = tuning().cpu_isa;
  if (name.empty()) return available().all().back();
  for (const InstructionSet& set : available().all()) {
    if (name == set.name) return set;
  }
  throw ValueError("cpu_isa is \"" + name + "\", which is not an instruction set of this CPU; " +
                   "use one of: " + available_names());
}

}  // namespace

const InstructionSet& instruction_set(const PackedWeight& weight) {
  const InstructionSet& set = widest_or_forced();
  const bool steps_down =
      tuning().cpu_isa.empty() && std::string_view(set.name) == "amx" && !suits_amx(weight);
  return steps_down ? available().sets[available().count - 2] : set;
}

bool prefers_l1_prefetch() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

std::string describe_instruction_sets() {
  return std::string(widest_or_forced().name) + " (available: " + available_names() + ")";
}

}  // namespace turnout::cpu
