// Hopper's compiled GEMMs as the host sees them, and the rules that choose among them by a GEMM's
// shape. No choice changes a result's bits.
#pragma once

#include "cuda/family.h"
#include "cuda/formats/choose.h"
#include "cuda/sm90/params.h"
#include "turnout/weight.h"

namespace turnout::cuda::sm90 {

/// One schedule of one format.
struct GemmKernel {
  void (*entry)(GemmParams);
  int panels;  ///< Of each math warpgroup.
  int min_width;
  int max_width;
  int max_warpgroups;
  int loader_warps;
  int epilogue_bytes;
  bool may_cluster;
};

struct GemmKernels {
  GemmKernel streaming;
  GemmKernel wide;
  GemmKernel unswapped;  ///< With no `entry` for most formats.
  DecodeKernel decode;
  int slabs;
  bool has_block_scales;
};

/// For formats/choose.h. The files of instances/ compile it for each format.
struct Instances {
  template <class F>
  static GemmKernels kernels();
};

struct GemmConfig {
  GemmSchedule schedule;
  GemmKernel kernel;
  TileConfig tiles;
  int ctas;
  int box_rows;
  bool weights_read_once;
  SharedLayout shared;
};

void configure_linear(TileTable& table, const GemmShape& shape);
LayerConfig configure_layer(TileTable& table, const GemmShape& up, const GemmShape& down);

/// A GEMM that `starts_early` takes its places on the SMs while the one before it still runs.
GemmConfig choose_config(const GemmShape& shape, const TileTable& table, bool starts_early);

}  // namespace turnout::cuda::sm90
