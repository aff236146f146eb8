// Hopper's compiled GEMMs as the host sees them, and the rules that choose among them by a GEMM's
// shape. No choice changes a result's bits.
#pragma once

#include "core/formats.h"
#include "cuda/family.h"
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

/// One for each file of instances/. `code` is the weights' type, and `tokens` the activations'.
GemmKernels passthrough_kernels(DType code, bool block_scales);
GemmKernels router_kernels(DType tokens);
GemmKernels strided_kernels(DType code, Order order);
GemmKernels byte_kernels(DType code, DType tokens);
GemmKernels int4_kernels(DType tokens);
GemmKernels grouped_int4_kernels(const BlockLayout& block);
GemmKernels int4_to_8_kernels(DType tokens, const BlockLayout& block);
GemmKernels fp4_kernels(ScaleKind scale, DType tokens);

GemmKernels kernels_for(Format format, const WeightLayout& layout, DType tokens);

inline constexpr int sm_shared_bytes = 228 * 1024;

struct GemmConfig {
  GemmSchedule schedule;
  GemmKernel kernel;
  int warpgroups;
  int most_row_tiles;
  int channel_tiles;
  int swizzle_group;
  int ctas;
  int box_rows;
  bool claims_tiles;
  bool weights_read_once;
  SharedLayout shared;
};

void configure_linear(TileTable& table, const GemmShape& shape);
LayerConfig configure_layer(TileTable& table, const GemmShape& up, const GemmShape& down);

/// A GEMM that `starts_early` takes its places on the SMs while the one before it still runs.
GemmConfig choose_config(const GemmShape& shape, const TileTable& table, bool starts_early);

}  // namespace turnout::cuda::sm90
