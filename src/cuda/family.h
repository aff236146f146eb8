// A kernel family is the GEMMs for one kind of GPU, with the rules that configure them. Everything
// outside its folder reaches it only through this table.
#pragma once

#include "cuda/gemm/job.h"

namespace turnout::cuda {

struct DecodeParams;

/// One format's instance of decode/kernel.cuh.
struct DecodeKernel {
  void (*entry)(DecodeParams);
  int chunk_blocks;  ///< The blocks of a panel in one pipeline stage.
  bool uses_mma_sync;
};

/// How activations reach a layer's GEMMs.
struct LayerConfig {
  bool packs_input;         ///< Tokens are copied into packed rows, not gathered by the up GEMM.
  bool up_quantizes;        ///< The up GEMM's epilogue quantizes its rows for the down GEMM.
  HandOver hand_over = {};  ///< For where no launch lies between the two.
};

struct KernelFamily {
  /// These two fill in how `table` cuts rows into tiles.
  void (*configure_linear)(TileTable& table, const GemmShape& shape);
  LayerConfig (*configure_layer)(TileTable& table, const GemmShape& up, const GemmShape& down);
  void (*run_gemm)(const GemmJob& job, cudaStream_t stream);
  DecodeKernel (*decode_kernel)(const PackedWeight& weight, DType operand);
};

/// mma.sync and cp.async, for every GPU from Ampere on but Hopper.
namespace sm80 {
extern const KernelFamily family;
}

/// wgmma and TMA, for Hopper.
namespace sm90 {
extern const KernelFamily family;
}

struct Gpu : GpuProperties {
  const KernelFamily& family;
};

}  // namespace turnout::cuda
