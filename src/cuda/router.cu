// The router's GEMM for small batches. It has few outputs and a long K, so a CTA takes as few as 8
// logits of 8 tokens, and its warps take one block of inputs each.
#include "cuda/router.h"

#include <algorithm>
#include <type_traits>

#include "core/formats.h"
#include "core/report.h"
#include "core/tuning.h"
#include "cuda/activations/input.h"
#include "cuda/common/bulk_copy.cuh"
#include "cuda/common/runtime.h"
#include "cuda/weights/layout.h"
#include "cuda/weights/panel_tile.h"

namespace turnout::cuda {
namespace {

constexpr int warps = 16;
constexpr int threads = warps * tile::warp_threads;
constexpr int group_rows = 8;  ///< Of weights or of tokens.
constexpr int block_inputs = tile::slab_bytes / 2;
constexpr int group_bytes = group_rows * tile::slab_bytes;
constexpr int largest_size = 4;
constexpr int max_stages = 8;

struct Projection {
  const uint8_t* weights = nullptr;
  Matrix bias = {};
  Matrix out = {};
  int32_t outputs = 0;
};

struct Params {
  Projection projections[2] = {};  ///< The router and the gate.
  int32_t router_groups = 0;       ///< The gate's one group follows them.
  int32_t groups = 0;
  int32_t row_tiles = 0;
  Matrix x = {};
  int32_t tokens = 0;
  int32_t inputs = 0;
  int32_t blocks = 0;
  int32_t stored_blocks = 0;
  int32_t stages = 0;
  SharedArray pipeline = {};
};

/// The start of a CTA's shared memory, for a tile of `Size` groups of weights by `Size` groups of
/// tokens. A round is as many blocks as give each warp one group of weights. A stage holds a round:
/// those groups, and then a row for each token.
template <int Size>
struct alignas(128) Storage {
  static constexpr int round_blocks = warps / Size;
  static constexpr int row_pitch = round_blocks * tile::slab_bytes + 16;  ///< Spreads the banks.

  /// [round % 2][block][group of tokens][group of weights][lane], as mma.sync leaves them
  tile::FloatPair partials[2][round_blocks][Size][Size][tile::warp_threads];
  uint64_t full[max_stages];  ///< Each warp arrives with the bytes that it copies.
};

/// `T` is the tokens' type, and that of the weights unless they are `Float32`. A block of those is
/// two of their layout's.
template <class T, int Size, bool Float32>
class RouterTile {
 public:
  TURNOUT_DEVICE explicit RouterTile(const Params& params)
      : params_(params),
        storage_(*reinterpret_cast<Storage<Size>*>(ptx::shared_memory())),
        warp_(ptx::shuffle(static_cast<int>(threadIdx.x / tile::warp_threads), 0)),
        lane_(static_cast<int>(threadIdx.x % tile::warp_threads)),
        first_group_(static_cast<int>(blockIdx.x % params.row_tiles) * Size),
        first_token_(static_cast<int>(blockIdx.x / params.row_tiles) * Size * group_rows),
        tokens_(min(params.tokens - first_token_, Size * group_rows)),
        weights_(group_at(first_group_ + warp_ % Size)) {}

  TURNOUT_DEVICE void run() const {
    const int rounds = ceil_div(params_.blocks, round_blocks);
    const Output output = own_output();
    prepare(output);
    follow_previous_kernel();
#pragma unroll 1
    for (int round = 0; round < params_.stages; ++round) load(round, round);
    uint32_t biases[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i < output.count) biases[i] = output.bias->bits(0, output.row + i);
    }
    tile::FloatPair sums = {};
#pragma unroll 1
    for (int round = 0, stage = 0, lap = 0; round < rounds; ++round) {
      ptx::mbarrier_wait(full(stage), lap % 2);
      multiply(round, stage);
      ptx::block_sync();  // The stage is free, and the partial sums are there.
      if (round + params_.stages < rounds) load(round + params_.stages, stage);
      if (warp_ >= first_summing_warp) add_partials(sums, round);
      if (++stage == params_.stages) stage = 0, ++lap;
    }
    finish_filling();
    if (output.count > 0) output.to[0] = sums.low + widen_bits(biases[0], output.bias->dtype);
    if (output.count > 1)
      output.to[output.stride] = sums.high + widen_bits(biases[1], output.bias->dtype);
  }

 private:
  static constexpr int round_blocks = Storage<Size>::round_blocks;
  static constexpr int row_pitch = Storage<Size>::row_pitch;
  static constexpr int halves = Float32 ? 2 : 1;
  static constexpr int weight_bytes = warps * halves * group_bytes;  ///< Of a stage.
  static constexpr int first_summing_warp = warps - Size * Size;

  /// Up to two neighbouring logits of one token.
  struct Output {
    float* to = nullptr;
    const Matrix* bias = nullptr;
    int row = 0;
    int count = 0;
    int64_t stride = 0;
  };

  TURNOUT_DEVICE tile::SharedAddress full(int stage) const {
    return ptx::shared_address(&storage_.full[stage]);
  }

  /// In the first block. Null past the last group.
  TURNOUT_DEVICE const uint8_t* group_at(int group) const {
    if (group > params_.router_groups) return nullptr;
    if (group == params_.router_groups) return params_.projections[1].weights;
    const int row = group * group_rows;
    return params_.projections[0].weights +
           int64_t{row / panel_rows} * params_.stored_blocks * code_bytes +
           PanelTile<T>::offset(row % panel_rows, 0);
  }

  TURNOUT_DEVICE Output own_output() const {
    const int index = warp_ - first_summing_warp;
    const int group = first_group_ + index % Size;
    const int token = index / Size * group_rows + lane_ / 4;
    if (index < 0 || group >= params_.groups || token >= tokens_) return {};
    const bool is_gate = group == params_.router_groups;
    const Projection& projection = params_.projections[is_gate ? 1 : 0];
    const int row = (is_gate ? 0 : group * group_rows) + lane_ % 4 * 2;
    if (row >= projection.outputs) return {};
    return {&projection.out.at<float>(first_token_ + token, row), &projection.bias, row,
            projection.outputs - row, projection.out.column_stride};
  }

  /// Until the previous kernel has ended, what it might write may only come as far as L2.
  TURNOUT_DEVICE void prepare(const Output& output) const {
    if (warp_ == 0 && lane_ < params_.stages)
      ptx::mbarrier_init(full(lane_), warps * fill_arrivals());
    ptx::fence_proxy_async();
    if (ptx::has_tma() && first_token_ == 0 && weights_ != nullptr && ptx::elect_one()) {
#pragma unroll 1
      for (int block = warp_ / Size; block < params_.stored_blocks; block += round_blocks) {
        ptx::prefetch_bytes(weights_ + int64_t{block} * code_bytes, group_bytes);
      }
    }
    if (!ptx::has_tma() && first_token_ == 0 && weights_ != nullptr) {
#pragma unroll 1
      for (int block = warp_ / Size + lane_ / group_rows * round_blocks;
           block < params_.stored_blocks; block += tile::warp_threads / group_rows * round_blocks) {
        ptx::prefetch_line(weights_ + int64_t{block} * code_bytes + lane_ % group_rows * 128);
      }
    }
    if (output.count > 0 && output.bias->present())
      ptx::prefetch_line(output.bias->address(0, output.row));
    ptx::block_sync();
  }

  TURNOUT_DEVICE void load(int round, int stage) const {
    const tile::SharedAddress base = ptx::shared_address(&storage_) + params_.pipeline.at(stage);
    const int block = round * round_blocks + warp_ / Size;
    const int groups =
        weights_ == nullptr ? 0 : max(min(params_.stored_blocks - block * halves, halves), 0);
    const int first_input = round * round_blocks * block_inputs;
    const int row_bytes =
        round_up(min(params_.inputs - first_input, round_blocks * block_inputs), 8) * 2;
    const int rows = (tokens_ - warp_ + warps - 1) / warps;
    fill_stage(full(stage), groups * group_bytes + rows * row_bytes, [&]() TURNOUT_INLINED {
#pragma unroll
      for (int i = 0; i < halves; ++i) {
        if (i >= groups) break;
        copy_run(base + (warp_ * halves + i) * group_bytes,
                 weights_ + int64_t{block * halves + i} * code_bytes, group_bytes, full(stage),
                 tile::Eviction::normal);
      }
#pragma unroll
      for (int i = 0; i < ceil_div(Size * group_rows, warps); ++i) {
        if (i >= rows) break;
        const int token = warp_ + i * warps;
        copy_run(base + weight_bytes + token * row_pitch,
                 &params_.x.at<uint16_t>(first_token_ + token, 0) + first_input, row_bytes,
                 full(stage), tile::Eviction::normal);
      }
    });
  }

  /// Half a block of a group of tokens, of whose rows `inputs` are left.
  TURNOUT_DEVICE tile::Quad read_tokens(tile::SharedAddress rows, int group, int inputs) const {
    const int token = min(group * group_rows + lane_ % 8, tokens_ - 1);
    tile::Quad pairs = ptx::ldmatrix(rows + token * row_pitch + lane_ / 8 * 16);
    if (inputs >= block_inputs / 2) return pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int left = inputs - i * 8 - lane_ % 4 * 2;
      pairs.word[i] &= left > 1 ? 0xFFFFFFFF : (left > 0 ? 0xFFFF : 0);
    }
    return pairs;
  }

  /// Rounds a pair to bfloat16, and leaves the rest in it. Three such terms add up to any float32,
  /// and two to any float16.
  static TURNOUT_DEVICE uint32_t take_term(tile::FloatPair& rest) {
    const uint32_t term = ptx::narrow_pair<tile::bf16>(rest.low, rest.high);
    const tile::FloatPair taken = ptx::widen_pair<tile::bf16>(term);
    rest = {rest.low - taken.low, rest.high - taken.high};
    return term;
  }

  /// Adds one step. Tokens take the side of 16 rows here, so that the weights may be as few as 8.
  template <int Terms>
  static TURNOUT_DEVICE void add_step(float (&sums)[4], tile::Quad tokens,
                                      const tile::Quad (&weights)[Terms], int word) {
    constexpr bool splits_tokens = Float32 && !tile::same_type<T, tile::bf16>;
    tile::FloatPair rest[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) rest[i] = ptx::widen_pair<T>(tokens.word[i]);
#pragma unroll
    for (int part = 0; part < (splits_tokens ? 2 : 1); ++part) {
#pragma unroll
      for (int i = 0; splits_tokens && i < 4; ++i) tokens.word[i] = take_term(rest[i]);
#pragma unroll
      for (const tile::Quad& term : weights) {
        ptx::mma<std::conditional_t<Float32, tile::bf16, T>>(sums, tokens, term.word[word],
                                                             term.word[word + 1]);
      }
    }
  }

  TURNOUT_DEVICE void multiply(int round, int stage) const {
    const tile::SharedAddress base = ptx::shared_address(&storage_) + params_.pipeline.at(stage);
    float sums[ceil_div(Size, 2)][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int inputs =
          params_.inputs - (round * round_blocks + warp_ / Size) * block_inputs - half * 32;
      if (weights_ == nullptr || inputs <= 0) break;
      tile::Quad weights[Float32 ? 3 : 1];
      if constexpr (Float32) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          auto rest = *ptx::shared_pointer<const tile::FloatPair>(
              base + (warp_ * 2 + half) * group_bytes +
              PanelTile<T>::offset(lane_ / 4, i * 32 + lane_ % 4 * 8));
#pragma unroll
          for (tile::Quad& term : weights) term.word[i] = take_term(rest);
        }
      } else {
        weights[0] = ptx::ldmatrix(base + warp_ * group_bytes + (half * 32 + lane_) * 16);
      }
      const tile::SharedAddress rows =
          base + weight_bytes + warp_ / Size * tile::slab_bytes + half * 64;
#pragma unroll
      for (int group = 0; group < Size; group += 2) {
        const tile::Quad upper = read_tokens(rows, group, inputs);
        const tile::Quad lower = Size > 1 ? read_tokens(rows, group + 1, inputs) : upper;
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          add_step(sums[group / 2],
                   {upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]}, weights,
                   i);
        }
      }
    }
#pragma unroll
    for (int group = 0; group < Size; ++group) {
      const float* pair = sums[group / 2] + group % 2 * 2;
      storage_.partials[round % 2][warp_ / Size][group][warp_ % Size][lane_] = {pair[0], pair[1]};
    }
  }

  TURNOUT_DEVICE void add_partials(tile::FloatPair& sums, int round) const {
    const int index = warp_ - first_summing_warp;
#pragma unroll
    for (int block = 0; block < round_blocks; ++block) {
      const tile::FloatPair partial =
          storage_.partials[round % 2][block][index / Size][index % Size][lane_];
      sums = {sums.low + partial.low, sums.high + partial.high};
    }
  }

  const Params& params_;
  Storage<Size>& storage_;
  int warp_;
  int lane_;
  int first_group_;
  int first_token_;
  int tokens_;
  const uint8_t* weights_;  ///< The warp's group.
};

/// It leaves half of an SM's registers to the decode kernel, unless cp.async and float32 need them.
template <class T, int Size, bool Float32>
__global__ void __launch_bounds__(threads, Float32 && !ptx::has_tma() ? 1 : 2)
    multiply_router(const __grid_constant__ Params params) {
  RouterTile<T, Size, Float32>(params).run();
}

int64_t count_tiles(int64_t groups, int64_t tokens, int size) {
  return ceil_div<int64_t>(groups, size) * ceil_div<int64_t>(tokens, int64_t{size} * group_rows);
}

template <int Size, bool Float32>
auto kernel_for(DType tokens) {
  return tokens == DType::bfloat16 ? multiply_router<tile::bf16, Size, Float32>
                                   : multiply_router<tile::f16, Size, Float32>;
}

/// Takes the smallest tiles that all run at once. An SM loads only about 65 kB a microsecond, so
/// many SMs count for more than few bytes. Two tiles of the middle size fit one. A tile with
/// more groups than there are would leave warps idle.
template <int Size = 1>
void launch_tiles(Params& params, bool is_float32, const Gpu& gpu, cudaStream_t stream) {
  const int64_t ctas = count_tiles(params.groups, params.tokens, Size);
  if constexpr (Size < largest_size) {
    const int forced = tuning().router_tile;
    const bool is_too_small = ctas > gpu.sm_count * Size && params.groups > Size;
    if (forced > 0 ? forced > Size * group_rows : is_too_small) {
      return launch_tiles<2 * Size>(params, is_float32, gpu, stream);
    }
  }
  params.row_tiles = ceil_div(params.groups, Size);
  const int rows = std::min(params.tokens, Size * group_rows);
  params.pipeline = {
      sizeof(Storage<Size>),
      round_up(warps * group_bytes * (is_float32 ? 2 : 1) + rows * Storage<Size>::row_pitch, 128)};
  // The decode kernel takes a little over half of an SM. Half of a small one holds no stage.
  const bool shares_sm = gpu.cta_shared_bytes() > least_cta_shared_bytes &&
                         ((params.tokens <= group_rows && gpu.has_pdl()) ||
                          (ctas > gpu.sm_count && Size < largest_size));
  const int budget = gpu.sm_shared_bytes / (shares_sm ? 2 : 1) - 1024 - reserved_shared_bytes;
  params.stages = std::min({(budget - params.pipeline.offset) / params.pipeline.item_bytes,
                            ceil_div(params.blocks, Storage<Size>::round_blocks), max_stages});
  launch(
      is_float32 ? kernel_for<Size, true>(params.x.dtype) : kernel_for<Size, false>(params.x.dtype),
      {.ctas = ctas,
       .threads = threads,
       .shared_bytes = params.pipeline.at(params.stages),
       .pdl = true},
      params, stream);
  report_kernel({.kernel = "router",
                 .family = gpu.name(),
                 .tile_tokens = Size * group_rows,
                 .tile_channels = Size * group_rows,
                 .warpgroups = warps / 4,
                 .stages = params.stages,
                 .cluster = 1,
                 .ctas = static_cast<int>(ctas)});
}

Projection projection_of(const LinearCall* call) {
  if (call == nullptr) return {};
  return {static_cast<const uint8_t*>(call->weight.data), matrix_of(call->options.bias),
          matrix_of(call->out), static_cast<int32_t>(call->weight.spec.out_features)};
}

}  // namespace

bool has_whole_pieces(const Matrix& x, const PackedWeight& weight) {
  return readable_in_place(x, weight) && weight.spec.in_features % 8 == 0;
}

bool splits_inputs(const PackedWeight& router) {
  return !router.in_place.present && format_info(router.spec.format).code_bits == 16;
}

bool suits_router_kernel(const LinearCall& call, const Gpu& gpu) {
  if (!has_whole_pieces(matrix_of(call.x), call.weight)) return false;
  if (call.weight.spec.format == Format::float32) return true;
  if (!splits_inputs(call.weight)) return false;
  if (const int forced = tuning().router_tile; forced > 0)
    return forced <= largest_size * group_rows;
  // A GEMM would pad so few outputs to a whole panel.
  const auto groups = ceil_div<int64_t>(call.weight.spec.out_features, group_rows);
  return groups == 1 || count_tiles(groups, call.x.shape[0], largest_size) <= gpu.sm_count;
}

void run_routers(const LinearCall* router, const LinearCall* gate, const Matrix& x, const Gpu& gpu,
                 cudaStream_t stream) {
  const LinearCall& call = router != nullptr ? *router : *gate;
  Params params = {.projections = {projection_of(router), projection_of(gate)},
                   .x = x,
                   .tokens = static_cast<int32_t>(call.x.shape[0]),
                   .inputs = static_cast<int32_t>(call.x.shape[1])};
  params.router_groups = ceil_div(params.projections[0].outputs, group_rows);
  params.groups = params.router_groups + (gate != nullptr ? 1 : 0);
  params.blocks = ceil_div(params.inputs, block_inputs);
  params.stored_blocks = weight_layout(call.weight).blocks;
  launch_tiles(params, call.weight.spec.format == Format::float32, gpu, stream);
}

}  // namespace turnout::cuda
