// Finds out which instruction sets this CPU has, and chooses one.
#include <omp.h>

#include <string>
#include <string_view>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "core/tuning.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "turnout/error.h"

namespace turnout::cpu {
namespace {

#if defined(__x86_64__)
/// Clang's `__builtin_cpu_supports` learned this feature only recently.
bool has_avx_vnni() {
  unsigned eax = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 && (eax & bit_AVXVNNI) != 0;
}
#endif

/// Slowest first.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> available;
  available.push_back({"portable", &portable_kernels, false});
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return available;
  available.push_back({"avx2", &avx2_kernels, false});
  if (has_avx_vnni()) available.push_back({"avx_vnni", &avx_vnni_kernels(), false});
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512vnni")) {
    return available;
  }
  const bool has_bfloat16 = __builtin_cpu_supports("avx512bf16") != 0;
  available.push_back({"avx512", &avx512_kernels, has_bfloat16});
  if (has_bfloat16 && request_amx()) available.push_back({"amx", &amx_kernels, true});
#elif defined(__aarch64__) && defined(__linux__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0)
    available.push_back({"neon", &neon_kernels, false});
#endif
  return available;
}

const std::vector<InstructionSet>& available() {
  static const std::vector<InstructionSet> detected = detect();
  return detected;
}

std::string available_names() {
  std::string names;
  for (const InstructionSet& set : available()) {
    if (!names.empty()) names += ", ";
    names += set.name;
  }
  return names;
}

/// AMX loads its operands from memory, so weights that need decoding take a pass through L1 first.
/// For a few rows, that is up to three times slower than AVX-512. Integer sums are exact, so there
/// the kernels choose by the number of rows. Floats round differently on the two, and results must
/// be batch-invariant.
bool suits_amx(const PackedWeight& weight) {
  const Format format = weight.spec.format;
  return format_info(format).code == CodeKind::bfloat16 || weight.compute == Compute::int8 ||
         (weight.compute == Compute::int8_group && has_strips(format, weight.compute));
}

const InstructionSet& widest_or_forced() {
  const std::string& name = tuning().cpu_isa;
  if (name.empty()) return available().back();
  for (const InstructionSet& set : available()) {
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
  return steps_down ? available()[available().size() - 2] : set;
}

bool prefers_l1_prefetch() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

std::string CpuBackend::describe(Device) const {
  const int threads = omp_get_max_threads();
  return "CPU with " + std::to_string(threads) + (threads == 1 ? " thread" : " threads") +
         ", using " + widest_or_forced().name + " (available: " + available_names() + ")";
}

}  // namespace turnout::cpu

const turnout::Backend& turnout::cpu_backend() {
  static const cpu::CpuBackend backend;
  return backend;
}
