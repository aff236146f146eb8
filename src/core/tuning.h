// Private: lets tests and tuning sweeps override what the back ends would choose. No override
// changes a result's bits, apart from the CPU's instruction set.
#pragma once

#include <string>
#include <string_view>

namespace turnout {

enum class GemmSchedule { automatic, streaming, wide, unswapped };
inline constexpr const char* schedule_names[] = {"automatic", "streaming", "wide", "unswapped"};

/// Whether the up GEMM gathers its tokens, or they are packed by expert before it.
enum class InputPath { automatic, gather, pack };
inline constexpr const char* input_names[] = {"automatic", "gather", "pack"};

/// Whether a layer runs as separate kernels, or as the one decode kernel.
enum class LayerPath { automatic, separate, decode };
inline constexpr const char* path_names[] = {"automatic", "separate", "decode"};

/// Zero or `automatic` leaves a choice to the rule. `unswapped`, `decode` and clusters apply only
/// to the calls that allow them: core/report.h tells what ran.
struct GemmTuning {
  GemmSchedule schedule = GemmSchedule::automatic;
  int warpgroups = 0;
  int width = 0;
  int stages = 0;
  int ctas_per_sm = 0;
  int swizzle_group = 0;
};

struct Tuning {
  GemmTuning up;  ///< Also the GEMM of `linear`.
  GemmTuning down;
  int router_tile = 0;  ///< 8, 16 or 32 tokens for the router's own kernel, or more for the GEMM.
  int plan_chunk_tokens = 0;
  int cluster = 0;  ///< CTAs: 1 or 2.
  InputPath input = InputPath::automatic;
  LayerPath path = LayerPath::automatic;
  int decode_ctas = 0;
  int decode_stages = 0;  ///< At most.
  std::string cpu_isa;
  int cpu_nodes = 0;  ///< Pretends that threads take turns among this many NUMA nodes.
};

/// The calling thread's overrides.
const Tuning& tuning();

/// Replaces them, from text such as "up.schedule=wide down.width=64 cpu_isa=avx2". Empty text
/// clears them. Throws ValueError for an unknown name or value.
void set_tuning(std::string_view text);

}  // namespace turnout
