#include "cuda/activations/combine.h"

#include "cuda/activations/piece.cuh"
#include "cuda/common/runtime.h"

namespace turnout::cuda {
namespace {

constexpr int threads = 128;
constexpr int batch_routes = 8;  ///< Rows that a thread has in flight.

struct Params {
  CombineParams job;
  uint32_t token_ctas;
  bool vector_out;
  bool vector_addend;
};

TURNOUT_DEVICE void add(Piece& sum, const Piece& piece) {
#pragma unroll
  for (int i = 0; i < piece_columns; ++i) sum.value[i] += piece.value[i];
}

TURNOUT_DEVICE void look_up(int (&rows)[batch_routes], const CombineParams& job, int token,
                            int first_slot) {
#pragma unroll
  for (int i = 0; i < batch_routes; ++i) {
    rows[i] = first_slot + i < job.top_k ? job.inverse[token * job.top_k + first_slot + i] : -1;
  }
}

TURNOUT_DEVICE tile::Quad& quad_at(const Matrix& matrix, int row, int channel) {
  return *reinterpret_cast<tile::Quad*>(&matrix.at<uint16_t>(row, 0) + channel);
}

template <class T>
TURNOUT_DEVICE void finish(Piece sum, const Params& params, int token, int channel) {
  const CombineParams& job = params.job;
  const int present = job.channels - channel;
  if (params.vector_addend) {
    add(sum, widen_piece<T>(quad_at(job.addend, token, channel)));
  } else if (job.addend.present()) {
#pragma unroll
    for (int i = 0; i < piece_columns; ++i) {
      if (i < present) sum.value[i] += job.addend.real(token, channel + i);
    }
  }
  const tile::Quad pairs = narrow_piece<T>(sum);
  if (params.vector_out) {
    quad_at(job.out, token, channel) = pairs;
    return;
  }
#pragma unroll
  for (int i = 0; i < piece_columns; ++i) {
    const auto bits = static_cast<uint16_t>(pairs.word[i / 2] >> i % 2 * 16);
    if (i < present) job.out.at<uint16_t>(token, channel + i) = bits;
  }
}

template <class T>
__global__ void __launch_bounds__(threads) sum_routes(const __grid_constant__ Params params) {
  const CombineParams& job = params.job;
  const int token = static_cast<int>(blockIdx.x / params.token_ctas);
  const int channel =
      static_cast<int>(blockIdx.x % params.token_ctas * threads + threadIdx.x) * piece_columns;
  int rows[batch_routes];
  look_up(rows, job, token, 0);
  follow_previous_kernel();
  if (channel >= job.channels) return;
  const bool has_failed = job.failure != nullptr && *job.failure != 0;
  Piece sum = {};
  for (int slot = 0; slot < job.top_k; slot += batch_routes) {
    if (slot > 0) look_up(rows, job, token, slot);
    tile::Quad pairs[batch_routes] = {};
#pragma unroll
    for (int i = 0; i < batch_routes; ++i) {
      if (rows[i] >= 0) pairs[i] = quad_at(job.rows, rows[i], channel);
    }
#pragma unroll
    for (const tile::Quad& row : pairs) add(sum, widen_piece<T>(row));
  }
#pragma unroll
  for (float& value : sum.value) value = has_failed ? __uint_as_float(float_nan_bits) : value;
  finish<T>(sum, params, token, channel);
}

}  // namespace

int64_t combine_ctas(const CombineParams& params) {
  return int64_t{params.tokens} * ceil_div(params.channels, threads * piece_columns);
}

void combine(const CombineParams& params, cudaStream_t stream) {
  const auto takes_vectors = [&](const Matrix& matrix) {
    return matrix.present() && matrix.dtype == params.out.dtype && has_aligned_rows(matrix) &&
           params.channels % piece_columns == 0;
  };
  const int token_ctas = ceil_div(params.channels, threads * piece_columns);
  launch(params.out.dtype == DType::bfloat16 ? sum_routes<tile::bf16> : sum_routes<tile::f16>,
         {.ctas = combine_ctas(params), .threads = threads, .pdl = params.starts_early},
         Params{params, static_cast<uint32_t>(token_ctas), takes_vectors(params.out),
                takes_vectors(params.addend)},
         stream);
}

}  // namespace turnout::cuda
