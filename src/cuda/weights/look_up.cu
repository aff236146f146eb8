// Rows of a packed matrix in one of GGUF's formats, as values: a model's embedding. A thread has
// one, and works it out in FP32 as the format defines it.
#include "core/numbers.h"
#include "cuda/common/device.cuh"
#include "cuda/common/runtime.h"
#include "cuda/weights/gguf_places.h"
#include "cuda/weights/prepack.h"

namespace turnout::cuda {
namespace {

constexpr int block_inputs = block_spans * span_inputs;

struct Params {
  Matrix out;
  Matrix ids;
  const uint8_t* packed;
  WeightLayout layout;
  GgufBlock source;
  int64_t rows;
  int64_t columns;
};

TURNOUT_DEVICE float fp4_value(const Params& params, const uint32_t* block, const GgufPlaces& at,
                               int row) {
  const uint32_t code = unscramble_fp4(block[at.code() / 32]) >> at.code() % 32 & 15;
  const auto largest =
      *reinterpret_cast<const uint32_t*>(params.packed + params.layout.kept_at(0, row));
  const auto scale =
      static_cast<uint8_t>(field_at(block, at.scale(), 8) + largest - top_e8m0_scale);
  return bits_to_float(widen_magnitude<1, 1>(code & 7) | (code & 8) << 28) * e8m0_to_float(scale);
}

TURNOUT_DEVICE float value_at(const Params& params, int row, int index) {
  const GgufBlock& source = params.source;
  const auto* block = reinterpret_cast<const uint32_t*>(
      params.packed + params.layout.block_at(0, row / panel_rows, index));
  const GgufPlaces at(params.layout.block, source.codes.bits(), row % panel_rows,
                      static_cast<int>(threadIdx.x));
  if (source.code == GgufCode::e2m1) return fp4_value(params, block, at, row);
  const auto half = [&](int bit) {
    return fp16_to_float(static_cast<uint16_t>(field_at(block, bit, 16)));
  };
  const auto six_bits = [&](int kind) {
    uint32_t number = 0;
    for (int i = 0; i < 3; ++i) number |= field_at(block, at.sub_third(kind, i), 2) << 2 * i;
    return static_cast<float>(number);
  };
  uint32_t code = field_at(block, at.code(), source.codes.low.bits);
  if (const int high = source.codes.high.bits) code |= field_at(block, at.high_bits(), high) << 4;
  float scale = half(at.scale());
  float minimum = source.has_minimums() ? half(at.minimum()) : 0.0F;
  if (source.sub_scales == SubScales::int8)
    scale *= static_cast<int8_t>(field_at(block, at.sub_byte(), 8));
  if (source.sub_scales == SubScales::six_bits) {
    scale *= six_bits(0);
    minimum *= -six_bits(1);
  }
  const int zero = source.code == GgufCode::int8 ? 128 : source.zero;
  return scale * static_cast<float>(static_cast<int>(code) - zero) + minimum;
}

__global__ void __launch_bounds__(block_inputs) read_rows(const __grid_constant__ Params params) {
  const int64_t token = blockIdx.x / params.layout.blocks;
  const int index = static_cast<int>(blockIdx.x % params.layout.blocks);
  const int column = index * block_inputs + static_cast<int>(threadIdx.x);
  if (column >= params.columns) return;
  const int64_t id = params.ids.integer(token, 0);
  const float value = id >= 0 && id < params.rows ? value_at(params, static_cast<int>(id), index)
                                                  : bits_to_float(float_nan_bits);
  store_float(params.out.data, params.out.dtype, params.out.index(token, column), value);
}

}  // namespace

void look_up(const TensorView& out, const TensorView& ids, const PackedWeight& table, Format source,
             cudaStream_t stream) {
  const Params params = {
      matrix_of(out),        matrix_of(ids),           static_cast<const uint8_t*>(table.data),
      weight_layout(table),  format_info(source).gguf, table.spec.out_features,
      table.spec.in_features};
  launch(read_rows, {.ctas = ids.shape[0] * params.layout.blocks, .threads = block_inputs}, params,
         stream);
}

}  // namespace turnout::cuda
