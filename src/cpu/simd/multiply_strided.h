// Float weights that are read in place, on the vector units. Nothing is copied: for a few rows, a
// copy through L1 would add half to the time of the GEMM.
//
// `Values` is a policy for the stored type. It reads `2 * lanes` neighbouring values:
//
//     along(at, part)          as inputs of one output, in `parts` operands
//     across(at, stride, v)    as outputs, in two operands that each meet 4 bytes of staged inputs
//     splits_pairs             whether two such operands are the even and the odd values
//     bytes, x_bytes           the size of a value, and of a staged input
#pragma once

#include "cpu/simd/strided_columns.h"
#include "cpu/simd/strided_rows.h"

namespace turnout::cpu {
namespace {

template <CodeKind Stored>
struct FloatValues {
  static constexpr int bytes = Stored == CodeKind::float32 ? 4 : 2;
  static constexpr int x_bytes = 4;
  static constexpr int parts = 2;
  static constexpr bool splits_pairs = Stored == CodeKind::bfloat16;

  TURNOUT_INLINE static Ints along(const std::byte* at, int part) {
    if constexpr (Stored == CodeKind::bfloat16) {
      return Ints(part == 0 ? load<Words>(at) << 16 : load<Words>(at) & 0xFFFF0000U);
    } else if constexpr (Stored == CodeKind::float16) {
      return Ints(load_fp16(at + part * lanes * bytes));
    } else {
      return load<Ints>(at + part * lanes * bytes);
    }
  }
  TURNOUT_INLINE static Ints across(const std::byte* at, int64_t /*stride*/, int v) {
    return along(at, v);
  }
  TURNOUT_INLINE static Floats dot(Floats acc, Ints weights, Ints x) {
    return multiply_add(Floats(weights), Floats(x), acc);
  }
};

inline Stripe first_stripe(const StridedTile& tile) {
  if (tile.panels == 0) return {};
  if (!tile.matrix.is_transposed()) return rows_at(tile, 0);
  return tile.matrix.stripe(tile.first_panel, tile.panels, 0, stripe_inputs(tile.rows));
}

template <class Values>
void multiply_strided(const Tile& tile, const StridedTile& strided, const StridedTile& next) {
  for (int panel = 0; panel < strided.panels; ++panel) {
    std::fill_n(tile.accumulators + panel * strided.accumulator_stride(),
                tile.row_count * panel_channels, 0.0F);
  }
  strided.matrix.is_transposed() ? multiply_columns<Values>(tile, strided, first_stripe(next))
                                 : multiply_rows<Values>(tile, strided, first_stripe(next));
}

/// For float32 operands, which every instruction set has.
inline void multiply_floats_strided(const Tile& tile, const StridedTile& strided,
                                    const StridedTile& next) {
  const CodeKind code = tile.gemm->weight.code;
  if (code == CodeKind::bfloat16) {
    multiply_strided<FloatValues<CodeKind::bfloat16>>(tile, strided, next);
  } else if (code == CodeKind::float16) {
    multiply_strided<FloatValues<CodeKind::float16>>(tile, strided, next);
  } else {
    multiply_strided<FloatValues<CodeKind::float32>>(tile, strided, next);
  }
}

}  // namespace
}  // namespace turnout::cpu
