// A block's part of the sums of routes, as combine.cu makes them, while other blocks still write.
#pragma once

#include "cuda/decode/agenda.cuh"
#include "turnout/tile/ptx/arithmetic.h"
#include "turnout/tile/ptx/flags.h"

namespace turnout::cuda {

/// One thread, for two channels of one token.
TURNOUT_DEVICE void combine_pair(const DecodeParams& params, uint32_t live_routes, int token,
                                 int channel) {
  constexpr int batch = 8;
  const Matrix& rows = params.products[1].out;
  const bool is_bf16 = rows.dtype == DType::bfloat16;
  const bool has_second = channel + 1 < params.products[1].channels;
  tile::FloatPair addend = {};
  if (params.addend.present()) {
    addend = {params.addend.real(token, channel),
              params.addend.real(token, channel + (has_second ? 1 : 0))};
  }
  const int stride = static_cast<int>(rows.row_stride / 2);
  const uint32_t* from =
      static_cast<const uint32_t*>(rows.data) + token * params.top_k * stride + channel / 2;
  uint32_t live = live_routes >> token * params.top_k & ~0U >> (32 - params.top_k);
  tile::FloatPair sum = {};
#pragma unroll 1
  for (; live != 0; live >>= batch, from += batch * stride) {
    uint32_t pairs[batch];
#pragma unroll
    for (int i = 0; i < batch; ++i) pairs[i] = (live >> i & 1) != 0 ? unwritten : 0;
    for (bool waits = true; waits;) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (pairs[i] == unwritten) pairs[i] = ptx::load_relaxed(from + i * stride);
      }
      waits = false;
#pragma unroll
      for (const uint32_t pair : pairs) waits |= pair == unwritten;
      if (waits) ptx::poll_again();
    }
#pragma unroll
    for (const uint32_t pair : pairs) {
      const tile::FloatPair wide =
          is_bf16 ? ptx::widen_pair<tile::bf16>(pair) : ptx::widen_pair<tile::f16>(pair);
      sum = {sum.low + wide.low, sum.high + wide.high};
    }
  }
  sum = {sum.low + addend.low, sum.high + addend.high};
  const uint32_t pair = is_bf16 ? ptx::narrow_pair<tile::bf16>(sum.low, sum.high)
                                : ptx::narrow_pair<tile::f16>(sum.low, sum.high);
  params.out.at<uint16_t>(token, channel) = static_cast<uint16_t>(pair);
  if (has_second) params.out.at<uint16_t>(token, channel + 1) = static_cast<uint16_t>(pair >> 16);
}

/// The math warps of the blocks that stay. The last warps come first, having the fewest panels.
TURNOUT_DEVICE void combine_share(const DecodeParams& params, const Agenda& agenda) {
  const int size = agenda.crew_size();
  const int rank = agenda.crew_rank();
  if (size == 0) return;
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = (decode_math_threads - 1 - thread) / tile::warp_threads;
  const int token_pairs = ceil_div(params.products[1].channels, 2);
#pragma unroll 1
  for (int pair = (warp * size + rank) * tile::warp_threads + thread % tile::warp_threads;
       pair < params.tokens * token_pairs; pair += size * decode_math_threads) {
    combine_pair(params, agenda.live_routes(), pair / token_pairs, pair % token_pairs * 2);
  }
}

}  // namespace turnout::cuda
