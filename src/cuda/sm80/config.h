// The compiled GEMMs on mma.sync as the host sees them, and the rules that choose among them by a
// GEMM's shape and the GPU's properties. No choice changes a result's bits.
#pragma once

#include "cuda/family.h"
#include "cuda/sm80/params.h"

namespace turnout::cuda::sm80 {

/// One schedule of one format.
struct GemmKernel {
  void (*entry)(GemmParams);
  int panels;  ///< Of each math warpgroup.
  int min_width;
  int max_width;
  int max_warpgroups;
  int epilogue_bytes;
};

struct GemmKernels {
  GemmKernel streaming;
  GemmKernel wide;
  DecodeKernel decode;
  int slabs;
  int token_groups;
};

/// For formats/choose.h. The files of instances/ compile it for each format.
struct Instances {
  template <class F>
  static GemmKernels kernels();
};

GemmKernels kernels_for(const PackedWeight& weight, DType operand);

struct GemmConfig {
  GemmSchedule schedule;
  GemmKernel kernel;
  TileConfig tiles;
  int ctas;
  SharedLayout shared;
};

void configure_linear(TileTable& table, const GemmShape& shape);
LayerConfig configure_layer(TileTable& table, const GemmShape& up, const GemmShape& down);
GemmConfig choose_config(const GemmShape& shape, const TileTable& table);

}  // namespace turnout::cuda::sm80
