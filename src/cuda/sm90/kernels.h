// The compiled GEMMs, as the host sees them.
#pragma once

#include "cuda/decode/params.h"
#include "cuda/sm90/params.h"
#include "turnout/weight.h"

namespace turnout::cuda {

/// One schedule of one format.
struct GemmKernel {
  void (*entry)(GemmParams);
  int panels;  ///< Of each math warpgroup.
  int min_width;
  int max_width;
  int max_warpgroups;
  int loader_warps;
  int epilogue_bytes;
  bool may_pair;
};

struct GemmKernels {
  GemmKernel streaming;
  GemmKernel wide;
  GemmKernel unswapped;  ///< With no `entry` for most formats.
  void (*decode)(DecodeParams);
  int chunk_blocks;
  int slabs;
  bool has_block_scales;
};

/// `tokens` is the type in which activations enter the product. One source file has each family.
GemmKernels in_place_kernels(Format format);
GemmKernels strided_kernels(Format format, Order order);
GemmKernels int4_kernels(DType tokens, const BlockLayout& block);
GemmKernels symmetric_int4_kernels();
GemmKernels int4_to_8_kernels(DType tokens, const BlockLayout& block);
GemmKernels symmetric_int4_to_8_kernels(DType tokens);
GemmKernels byte_kernels(Format format, DType tokens);
GemmKernels fp4_kernels(Format format, DType tokens);

}  // namespace turnout::cuda
