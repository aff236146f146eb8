// What a format tells the GEMM. Besides the defaults below, a policy gives:
//
//     Element       the tensor cores' type
//     slabs         128-byte slabs of tokens in a block
//     in_registers  whether weights are unpacked into fragments, or read by descriptor
//     wide_width    the most tokens for which the wide schedule has registers
//     Block         a thread's view of one panel's block: `operand(step)`, and `scale(step)` if it
//                   promotes
#pragma once

namespace turnout::cuda {

struct PolicyDefaults {
  /// wgmma between additions to FP32 totals; 0 lets wgmma keep the totals.
  static constexpr int promote_steps = 0;
  /// Whether unpacking leaves registers for four fragments a batch, not two.
  static constexpr bool unpacks_lightly = true;
  /// Whether tokens have a scale for each block.
  static constexpr bool has_block_scales = false;
  /// Whether the layout may have a factor for each channel. If not, all have `fixed_factor`.
  static constexpr bool has_factors = true;
  static constexpr float fixed_factor = 1.0F;
  /// Whether the Unswapped schedule is compiled.
  static constexpr bool unswaps = false;
  /// Whether blocks come by tensor copy from a weight that was never packed, and if so, whether its
  /// outputs are contiguous and not its inputs.
  static constexpr bool is_strided = false;
  static constexpr bool is_transposed = false;
  /// Blocks in a stage of the decode kernel: 1 or 2. About 8 KB, if registers allow.
  static constexpr int chunk_blocks = 1;
};

}  // namespace turnout::cuda
