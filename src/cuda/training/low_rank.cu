// Both of LoRA's thin GEMMs in one kernel, and for an up projection the activation too.
//
// Memory bounds it, so operands go from global memory straight into mma fragments. A sum may take
// its terms in any order that both operands share, and outputs may be dealt out at will. So each
// lane loads and stores whole pieces of 16 bytes.
//
// It is batch-invariant: the warps always split the inputs in the same way, and add in order.
#include <algorithm>
#include <bit>

#include "cuda/activations/activate.cuh"
#include "cuda/common/runtime.h"
#include "cuda/training/kernels.h"
#include "cuda/training/rows.cuh"

namespace turnout::cuda {
namespace {

constexpr int warps = 8;
constexpr int threads = warps * tile::warp_threads;
constexpr int most_rows = 16;                    ///< Of a tile: mma's M.
constexpr int unit_columns = 4 * piece_columns;  ///< What a warp takes of a row at once.
constexpr int partial_floats = most_rows * rank_padding;
constexpr int partial_bytes = warps * partial_floats * 4;
static_assert(partial_floats == threads);

enum class Finish { add, activate, activate_gated };

struct Params {
  Matrix target;
  Matrix thin;
  Matrix source;
  Matrix a;
  Matrix inner;
  const uint16_t* b;
  const int32_t* gather;
  const int32_t* row_experts;
  const int32_t* row_limit;
  const float* row_weights;
  Activation activation;
  int32_t rank;
  int32_t inputs;
  int32_t outputs;
  int32_t units;
  int32_t tile_rows;
  int32_t splits;  ///< The CTAs that share a tile's outputs. Each computes all of `thin`.
  bool follows_gemm;
  bool kept;
};

/// Up to 16 rows of one expert. Lane 4g + t has rows g and g + 8, and piece t of each unit.
template <class T, Finish F>
class Tile {
 public:
  TURNOUT_DEVICE Tile(const Params& params, int expert, int first, int rows)
      : params_(params), expert_(expert), first_(first), rows_(rows) {}

  /// A whole CTA. The target then arrives in L2 while `shrink` runs.
  TURNOUT_DEVICE void prefetch_target() const {
    constexpr int line_columns = 64;
    for (int index = warp_; index < rows_; index += warps) {
      const uint16_t* target = row_at(params_.target, first_ + index);
      for (int column = thread_ % tile::warp_threads * line_columns; column < params_.outputs;
           column += tile::warp_threads * line_columns) {
        ptx::prefetch_line(target + column);
      }
    }
  }

  /// A whole CTA. Leaves the thin rows in shared memory.
  TURNOUT_DEVICE void shrink() const {
    uint16_t* sources[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sources[half] = nullptr;
      if (!has_row(half)) continue;
      sources[half] =
          row_at(params_.source, params_.gather != nullptr ? params_.gather[row(half)] : row(half));
    }
    auto* const partials = reinterpret_cast<float*>(ptx::shared_memory());
    for (int rank = 0; rank < params_.rank; rank += rank_padding) {
      float sums[2][4] = {};
      sum_inputs(sums, sources, rank);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int place = (g_ + i / 2 % 2 * 8) * rank_padding + i / 4 * 8 + 2 * t_ + i % 2;
        partials[warp_ * partial_floats + place] = sums[i / 4][i % 4];
      }
      ptx::block_sync();
      float sum = 0.0F;
#pragma unroll
      for (int warp = 0; warp < warps; ++warp) sum += partials[warp * partial_floats + thread_];
      thin_row(thread_ / rank_padding)[rank + thread_ % rank_padding] =
          static_cast<uint16_t>(ptx::narrow_pair<T>(sum, 0.0F));
      ptx::block_sync();
    }
  }

  /// A warp. `wait` is called before the first access to the target.
  template <class Wait>
  TURNOUT_DEVICE void expand(int split, const Wait& wait) const {
    float weights[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool is_given = params_.row_weights != nullptr && has_row(half);
      weights[half] = is_given ? params_.row_weights[row(half)] : 1.0F;
    }
    for (int unit = split * warps + warp_; unit < params_.units; unit += params_.splits * warps) {
      float deltas[parts][4][4] = {};
      sum_ranks(deltas, unit);
      wait();
      finish(deltas, weights, unit * 4 + t_);
    }
  }

  TURNOUT_DEVICE void keep_thin() const {
    for (int i = thread_; i < rows_ * params_.rank; i += threads) {
      row_at(params_.thin, first_ + i / params_.rank)[i % params_.rank] = thin_row(0)[i];
    }
  }

 private:
  /// The pieces of the target for each of the result: the gate's, and up's.
  static constexpr int parts = F == Finish::activate_gated ? 2 : 1;

  TURNOUT_DEVICE bool has_row(int half) const { return g_ + 8 * half < rows_; }
  TURNOUT_DEVICE int row(int half) const { return first_ + g_ + 8 * half; }

  TURNOUT_DEVICE uint16_t* thin_row(int index) const {
    return reinterpret_cast<uint16_t*>(ptx::shared_memory() + partial_bytes) + index * params_.rank;
  }

  TURNOUT_DEVICE void sum_inputs(float (&sums)[2][4], uint16_t* const (&sources)[2],
                                 int rank) const {
    constexpr int batch = 2;  // Units in flight.
    const int inputs = params_.inputs;
    const int64_t a_row = int64_t{expert_} * params_.rank + rank + g_;
    uint16_t* const rows[4] = {sources[0], sources[1], row_at(params_.a, a_row),
                               row_at(params_.a, a_row + 8)};
    for (int start = warp_ * batch * unit_columns; start < inputs;
         start += warps * batch * unit_columns) {
      const int column = start + t_ * piece_columns;
      tile::Quad pieces[batch][4];
#pragma unroll
      for (int i = 0; i < batch * 4; ++i)
        pieces[i / 4][i % 4] = load_piece(rows[i % 4], column + i / 4 * unit_columns, inputs);
      if (start + batch * unit_columns > inputs) {
#pragma unroll
        for (int i = 0; i < batch * 4; ++i)
          clear_padding(pieces[i / 4][i % 4], column + i / 4 * unit_columns, inputs);
      }
#pragma unroll
      for (int step = 0; step < batch * 2; ++step) {
        const tile::Quad(&own)[4] = pieces[step / 2];
        const int w = step % 2 * 2;
        const tile::Quad x = {
            {own[0].word[w], own[1].word[w], own[0].word[w + 1], own[1].word[w + 1]}};
        ptx::mma<T>(sums[0], x, own[2].word[w], own[2].word[w + 1]);
        ptx::mma<T>(sums[1], x, own[3].word[w], own[3].word[w + 1]);
      }
    }
  }

  /// Product j gives columns 2j and 2j + 1 of each piece.
  TURNOUT_DEVICE void sum_ranks(float (&deltas)[parts][4][4], int unit) const {
    const int first_column = (unit * 4 + g_ / 2) * parts * piece_columns + g_ % 2;
    const uint16_t* b =
        params_.b + (int64_t{expert_} * params_.outputs + first_column) * params_.rank;
    for (int rank = 4 * t_; rank < params_.rank; rank += rank_padding) {
      uint64_t columns[parts * 4];
#pragma unroll
      for (int j = 0; j < parts * 4; ++j) {
        columns[j] = first_column + 2 * j < params_.outputs
                         ? *reinterpret_cast<const uint64_t*>(b + 2 * j * params_.rank + rank)
                         : 0;
      }
      const auto* low = reinterpret_cast<const uint32_t*>(thin_row(g_) + rank);
      const auto* high = reinterpret_cast<const uint32_t*>(thin_row(g_ + 8) + rank);
      const tile::Quad thin = {{low[0], high[0], low[1], high[1]}};
#pragma unroll
      for (int j = 0; j < parts * 4; ++j) {
        ptx::mma<T>(deltas[j / 4][j % 4], thin, static_cast<uint32_t>(columns[j]),
                    static_cast<uint32_t>(columns[j] >> 32));
      }
    }
  }

  TURNOUT_DEVICE void finish(const float (&deltas)[parts][4][4], const float (&weights)[2],
                             int piece) const {
    const int column = piece * parts * piece_columns;
    if (column >= params_.outputs) return;
    tile::Quad sums[2][parts] = {};
#pragma unroll
    for (int i = 0; i < 2 * parts; ++i) {
      if (!has_row(i / parts)) continue;
      sums[i / parts][i % parts] =
          piece_at(row_at(params_.target, row(i / parts)), column + i % parts * piece_columns);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!has_row(half)) continue;
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        Piece sum = widen_piece<T>(sums[half][part]);
#pragma unroll
        for (int i = 0; i < piece_columns; ++i)
          sum.value[i] = fmaf(deltas[part][i / 2][half * 2 + i % 2], weights[half], sum.value[i]);
        sums[half][part] = narrow_piece<T>(sum);
        if (params_.kept) {
          piece_at(row_at(params_.target, row(half)), column + part * piece_columns) =
              sums[half][part];
        }
      }
      if constexpr (F != Finish::add)
        piece_at(row_at(params_.inner, row(half)), piece * piece_columns) = activate(sums[half]);
    }
  }

  /// Of the rounded sums, which are what a backward pass sees.
  TURNOUT_DEVICE tile::Quad activate(const tile::Quad (&sums)[parts]) const {
    float values[parts * piece_columns];
#pragma unroll
    for (int i = 0; i < parts * 4; ++i) {
      const tile::FloatPair pair = ptx::widen_pair<T>(sums[i % parts].word[i / parts]);
      values[2 * i] = pair.low;
      values[2 * i + 1] = pair.high;
    }
    if constexpr (parts == 2) {
      activate_gated(values, params_.activation);
    } else {
      apply_function<1>(values, params_.activation);
    }
    tile::Quad result;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      result.word[i] = ptx::narrow_pair<T>(values[2 * parts * i], values[2 * parts * i + 1]);
    return result;
  }

  const Params& params_;
  int expert_;
  int first_;
  int rows_;
  int thread_ = static_cast<int>(threadIdx.x);
  int warp_ = thread_ / tile::warp_threads;
  int g_ = thread_ % tile::warp_threads / 4;
  int t_ = thread_ % 4;
};

/// A CTA has `tile_rows` consecutive rows, and takes their experts in turn. After a GEMM it runs
/// beside it, and waits only once it has its first deltas.
template <class T, Finish F>
__global__ void __launch_bounds__(threads, F == Finish::activate_gated ? 2 : 3)
    add_low_rank(const __grid_constant__ Params params) {
  bool has_waited = false;
  const auto wait = [&]() TURNOUT_INLINED {
    if (!has_waited) follow_previous_kernel();
    has_waited = true;
  };
  if (!params.follows_gemm) wait();
  // Before its own wait, the down GEMM reads only its weights and the plan.
  if constexpr (F != Finish::add) ptx::launch_dependents();
  const int split = static_cast<int>(blockIdx.x % params.splits);
  const int lane = static_cast<int>(threadIdx.x % tile::warp_threads);
  int first = static_cast<int>(blockIdx.x / params.splits) * params.tile_rows;
  const int end = min(first + params.tile_rows, *params.row_limit);
  while (first < end) {
    const int own = first + lane < end ? params.row_experts[first + lane] : -1;
    const int expert = ptx::shuffle(own, 0);
    const int rows = __popc(ptx::ballot(own == expert));
    const Tile<T, F> tile(params, expert, first, rows);
    if (params.splits == 1) tile.prefetch_target();
    tile.shrink();
    tile.expand(split, wait);
    wait();
    if (split == 0 && params.thin.present()) tile.keep_thin();
    first += rows;
  }
  wait();
}

template <class T>
auto kernel_for(const LowRankJob& job) {
  if (!job.inner.present()) return add_low_rank<T, Finish::add>;
  return job.gated ? add_low_rank<T, Finish::activate_gated> : add_low_rank<T, Finish::activate>;
}

}  // namespace

void low_rank(const LowRankJob& job, const GpuProperties& gpu, cudaStream_t stream) {
  const TensorView& a = job.factors.a;
  const auto rank = static_cast<int32_t>(a.shape[1]);
  const int units = ceil_div(static_cast<int>(job.outputs), unit_columns * (job.gated ? 2 : 1));
  // A tile should seldom span experts. Few tiles are split, to spread their loads over the SMs.
  const auto mean_rows = static_cast<uint32_t>(std::max<int64_t>(job.rows / job.experts, 1));
  const int tile_rows = std::min(static_cast<int>(std::bit_floor(mean_rows)), most_rows);
  const int64_t tiles = ceil_div<int64_t>(job.rows, tile_rows);
  const auto splits =
      static_cast<int>(std::clamp<int64_t>(gpu.sm_count / tiles, 1, ceil_div(units, warps)));
  launch(job.target.dtype == DType::bfloat16 ? kernel_for<tile::bf16>(job)
                                             : kernel_for<tile::f16>(job),
         {.ctas = tiles * splits,
          .threads = threads,
          .shared_bytes = partial_bytes + most_rows * rank * 2,
          .pdl = true},
         Params{.target = job.target,
                .thin = job.thin,
                .source = job.source,
                .a = {a.data, a.dtype, a.strides[1], 1},
                .inner = job.inner,
                .b = array_of<uint16_t>(job.factors.b),
                .gather = job.gather,
                .row_experts = job.row_experts,
                .row_limit = job.row_limit,
                .row_weights = job.row_weights,
                .activation = job.activation,
                .rank = rank,
                .inputs = static_cast<int32_t>(a.shape[2]),
                .outputs = static_cast<int32_t>(job.outputs),
                .units = units,
                .tile_rows = tile_rows,
                .splits = splits,
                .follows_gemm = job.follows_gemm,
                .kept = job.kept},
         stream);
}

}  // namespace turnout::cuda
