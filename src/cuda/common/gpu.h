// What the rules that configure kernels know of a GPU.
#pragma once

namespace turnout::cuda {

/// The shared memory that the driver takes for each CTA.
inline constexpr int reserved_shared_bytes = 1024;
/// What a CTA may have on every GPU that Turnout runs on.
inline constexpr int least_cta_shared_bytes = 99 * 1024;

/// The instructions that a build of the kernels may use. Each has all those before it.
enum class Target { none, sm_80, sm_89, sm_90, sm_90a };
inline constexpr const char* target_names[] = {"none", "sm_80", "sm_89", "sm_90", "sm_90a"};

struct GpuProperties {
  int capability;  ///< 86 for compute capability 8.6.
  Target target;   ///< Of the code that the driver loads for it.
  int sm_count;
  int sm_shared_bytes;
  int l2_bytes;

  const char* name() const { return target_names[static_cast<int>(target)]; }
  int cta_shared_bytes() const { return sm_shared_bytes - reserved_shared_bytes; }
  bool has_fp8() const { return target >= Target::sm_89; }
  bool has_pdl() const { return target >= Target::sm_90; }
  bool has_tma() const { return target == Target::sm_90a; }

  /// The chips of GeForce cards. Their tensor cores take two to four times as long over 16-bit
  /// floats as over INT8, and leave the other units time to scale every product.
  bool is_graphics_chip() const {
    return (capability > 80 && capability < 90) || capability >= 120;
  }
};

}  // namespace turnout::cuda
