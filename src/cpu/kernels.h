// What an instruction set gives to the drivers in linear.cpp and layer.cpp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/layout.h"
#include "cpu/rows.h"
#include "cpu/step_kernels.h"
#include "cpu/strided.h"
#include "turnout/activation.h"

namespace turnout::cpu {

inline constexpr int largest_block_rows = 192;
/// The most rows of accumulators, counted over all the panels of a StridedTile.
inline constexpr int largest_strided_rows = 2 * largest_block_rows;

inline constexpr int transposed_inputs = 256;

/// The memory that a thread touches right after a tile. It may be in another core's cache, so it is
/// prefetched.
struct Upcoming {
  std::byte* const* targets = nullptr;  ///< [row]. The results go `target_offset` bytes further.
  int64_t target_offset = 0;
  int target_bytes = 0;
  const std::byte* rows = nullptr;  ///< The next tile's, if they differ and are contiguous.
  int64_t row_lines = 0;
};

/// One panel of weights, and the staged rows that multiply it.
struct Tile {
  const Gemm* gemm = nullptr;
  const std::byte* panel = nullptr;
  const std::byte* second_strip = nullptr;  ///< In the layout of strips.h. `panel` is the first.
  const std::byte* next_panel = nullptr;    ///< Only prefetched.
  const std::byte* const* rows = nullptr;
  int row_count = 0;
  /// [row, 64], aligned to a cache line. For int8 weights and operands they are int32.
  float* accumulators = nullptr;
  bool prefetches_into_l1 = false;
  Upcoming upcoming = {};
};

/// How a tile's accumulators become outputs.
struct Epilogue {
  const float* row_factors = nullptr;  ///< [row], optional. Applied before the bias.
  Span bias = {};                      ///< Optional, as is `gate_bias`.
  Span gate_bias = {};
  const Activation* activation = nullptr;
  float alpha = 1.0F;                   ///< For int8 targets.
  std::byte* const* targets = nullptr;  ///< [row], the address of output `first_target`
  int64_t first_target = 0;
  DType dtype = DType::float32;
  int64_t stride = 1;
  int64_t panel_gap = 0;  ///< The elements that a target skips after each panel.
};

/// A weighted sum over one token's routes, for a range of its outputs.
struct CombineJob {
  Span target = {};
  Span addend = {};  ///< Optional.
  int64_t outputs = 0;
  int routes = 0;
  const float* const* values = nullptr;  ///< [route], the first panel's 64 values
  const float* weights = nullptr;        ///< [route]
  int64_t panel_stride = 0;              ///< From those to the next panel's.
};

struct Kernels {
  void (*stage)(std::byte* row, const Gemm& gemm, const RowSource& source);
  /// Batch-invariant: a row's results depend neither on the other rows nor on their number.
  void (*multiply)(const Tile& tile);
  /// Likewise for each panel of a weight that was never packed. `next` is only prefetched.
  void (*multiply_strided)(const Tile& tile, const StridedTile& strided, const StridedTile& next);
  /// Writes `outputs` values to each target, from output `first` on.
  void (*run_epilogue)(const Tile& tile, const Epilogue& epilogue, int64_t first, int outputs);
  void (*combine)(const CombineJob& job);
  StepKernels step;
  /// Of the tile's panel, up to `transposed_inputs` inputs from a multiple of that on. Each 64 of
  /// them become [channel, input] in float32, `panel_stride` floats apart.
  void (*dequantize_transposed)(float* target, int64_t panel_stride, const Tile& tile,
                                int64_t first_input);
};

extern const Kernels portable_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;
extern const Kernels amx_kernels;
extern const Kernels neon_kernels;
/// Those of AVX2, but for int8 operands. Only a CPU that has the set may call this.
const Kernels& avx_vnni_kernels();

/// Whether this CPU has AMX and the system lets the process use it.
bool request_amx();

struct InstructionSet {
  const char* name = nullptr;
  const Kernels* kernels = nullptr;
  bool has_bfloat16 = false;
};

/// The set that `tuning()` names, or else the fastest that this CPU has for `weight`.
const InstructionSet& instruction_set(const PackedWeight& weight);

/// Zen 5 streams weights about a tenth faster when they are prefetched into L1. Intel's L1 tracks
/// far fewer misses than its L2, so other CPUs prefetch into L2.
bool prefers_l1_prefetch();

}  // namespace turnout::cpu
